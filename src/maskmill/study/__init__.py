"""What the user wrote: the schema of a study, loading it, and checking it."""
