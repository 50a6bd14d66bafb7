"""Means, contrasts and their standard errors."""
