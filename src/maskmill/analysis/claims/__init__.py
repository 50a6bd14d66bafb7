"""A study's questions, and the verdicts on them."""
