"""What the model and the trainer hold: buffers, weights, attributes, collections and metrics."""
