"""The epoch iterator: uneven ranks, the bookmark, and catching up after a resume."""
