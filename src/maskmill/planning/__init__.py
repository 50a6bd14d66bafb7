"""Which of a study's jobs are due, what they cost, and what is written when it starts."""
