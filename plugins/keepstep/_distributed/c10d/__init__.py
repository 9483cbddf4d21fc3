"""The only place that uses private names of c10d."""
