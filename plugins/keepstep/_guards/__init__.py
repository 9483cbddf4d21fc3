"""One module for each guard, and the helpers that only it uses. Internal: nothing here is a public name."""
