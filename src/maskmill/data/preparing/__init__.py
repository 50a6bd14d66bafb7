"""Turning a source into a store: one index, then parts that any job can write, then the splits."""
