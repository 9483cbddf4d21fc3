"""What to try after a rank has run out of memory, and in which order."""
