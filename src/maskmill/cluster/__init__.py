"""Running a study on Slurm: resource requests, checks before submission, and retries."""
