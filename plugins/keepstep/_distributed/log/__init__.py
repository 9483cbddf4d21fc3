"""The record of the collectives that each rank has issued."""
