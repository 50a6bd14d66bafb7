# Your cluster. Nothing here renames a run. docs/site-keys.md describes every key.

account: null # null leaves these three to Slurm's defaults
partition: null # for GPU jobs
cpu_partition: null
gpu_type: null # such as a100, if your cluster asks for one
gpus_per_node: 8
cpus_per_gpu: 24 # about what `paper` needs to keep an H100 busy; `maskmill plan` prices fewer
time_limit: 4h # of each job; a longer run goes on in the next
max_jobs: null # in the queue at once, if your cluster limits that
exclude: [] # nodes to stay away from
setup: [] # shell lines for the start of each job, such as `module load cuda`

# These hold with or without the profile. $SCRATCH and ~ are expanded.
results: null # what must last: specs, scores and weights
data: null # the sources' files
cache: null # what may be purged: prepared data and resume checkpoints
keep_finetuned_weights: true
