"""How ranks agree on a step, abandon it, or stop together. Internal: nothing here is a public name."""
