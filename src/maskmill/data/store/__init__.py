"""A store: one data set, prepared as memory-mapped Arrow files. Building it, and reading it."""
