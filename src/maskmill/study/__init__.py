"""Studies: their schema, the runs that they expand into, and where those live."""
