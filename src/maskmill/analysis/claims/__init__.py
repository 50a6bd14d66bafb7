"""The papers' claims, as tests on a table of scores."""
