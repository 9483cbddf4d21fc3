"""Saves, compares and restores the value of a variable."""
