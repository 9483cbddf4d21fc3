"""Runs a batch in parts, and again after a failure. Internal: nothing here is a public name."""
