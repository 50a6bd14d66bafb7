"""Sources, the prepared store, and batches."""
