"""Getting a source's files. Nothing outside this package and `hub` uses the network."""
