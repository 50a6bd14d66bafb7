"""From a study to its runs and jobs, and what of them is on disk. Planning only reads."""
