"""Reads ZeRO checkpoints at any world size. Internal: nothing here is a public name."""
