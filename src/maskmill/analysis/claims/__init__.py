"""The papers' claims, as statistical tests on a table of scores."""
