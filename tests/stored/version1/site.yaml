version: 1
partition: gpu
gpus_per_node: 4
time_limit: 2h
setup: [module load cuda]
