"""The model families, and the interface through which training and scoring use any model."""
