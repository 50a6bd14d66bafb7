# `snakemake --profile slurm`. Describe your cluster in site.yaml, not here.

# It submits a job again until its run is finished. Its options start with `maskmill-`.
executor: maskmill
# Not `config:`, which Snakemake drops whole as soon as you type any `--config`.
configfile: study.yaml
jobs: 200
local-cores: 2
latency-wait: 60
# A pre-empted job then ends on every kind of partition, and maskmill submits it again.
maskmill-no-requeue: true
maskmill-pass-command-as-script: true
