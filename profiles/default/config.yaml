# Read by every `snakemake` in this folder. It sets no `cores`: that would override other profiles.

# Runs are named by their settings, so an edit to a rule or a parameter must not redo them.
rerun-triggers: [mtime]
# Every output appears whole or not at all, so one whose job outlived Snakemake is good.
ignore-incomplete: true
# Snakemake's lock outlives a killed Snakemake. maskmill holds one of its own, which does not.
nolock: true
# It prints progress, warnings, failures and findings. `--verbose` shows all of Snakemake's log.
logger: maskmill
keep-going: true
show-failed-logs: true
# The default scheduler calls a solver that has no build for Apple silicon.
scheduler: greedy
