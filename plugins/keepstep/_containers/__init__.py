"""Reaches the tensors in batches, outputs and other nested objects."""
