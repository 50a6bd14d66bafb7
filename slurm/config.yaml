# `snakemake --profile slurm`. Describe your cluster in site.yaml, not here.

executor: slurm
# Not `config:`, which Snakemake drops whole as soon as you type any `--config`.
configfile: study.yaml
jobs: 200
local-cores: 2
latency-wait: 60
# A pre-empted job then ends on every kind of partition, and maskmill submits it again.
slurm-no-requeue: true
slurm-pass-command-as-script: true
