"""Scoring a model on a split, each query's outcome, and the metrics derived from outcomes."""
