"""The only place that uses private names of c10d. Internal: nothing here is a public name."""
