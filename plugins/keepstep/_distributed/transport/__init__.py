"""How ranks reach each other on the host."""
