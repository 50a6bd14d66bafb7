"""What a user sees of a running study, in a terminal, a pipe or a notebook."""
