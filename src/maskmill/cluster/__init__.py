"""Slurm: what jobs ask for, what is checked beforehand, and how jobs and Snakemake are revived."""
