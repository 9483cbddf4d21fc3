"""The optimizers' settings, and gradients outside the model."""
