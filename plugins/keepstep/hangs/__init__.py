"""Finds out why ranks wait for each other. Internal: nothing here is a public name."""
