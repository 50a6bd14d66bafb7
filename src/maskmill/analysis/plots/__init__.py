"""Styles and layouts that the notebooks' figures share, and the masking playground."""
