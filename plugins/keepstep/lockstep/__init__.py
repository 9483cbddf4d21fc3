"""Lets ranks take different paths through a model. Internal: nothing here is a public name."""
