# What the profile changes in config/config.yaml.
slurm: true
