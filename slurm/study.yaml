# What the profile changes in config/config.yaml.
study: paper
slurm: true
