"""Snapshots of all that a pass may change, from which a retry starts again."""
