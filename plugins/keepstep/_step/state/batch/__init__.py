"""The batch as it arrived."""
