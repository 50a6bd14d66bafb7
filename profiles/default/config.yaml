# Read by every `snakemake` in this folder. It sets no `cores`: that would override other profiles.

# Runs are named by their settings, so an edit to a rule or a parameter must not redo them.
rerun-triggers: [mtime]
# Safe, because a training job's only output is a receipt.
rerun-incomplete: true
keep-going: true
show-failed-logs: true
# The default scheduler calls a solver that has no build for Apple silicon.
scheduler: greedy
