"""For each engine, how a rank takes part in the gathers and reductions that only its peers need."""
