"""The state of random generators."""
