# Override any of these with `--config key=value`.

study: quickstart # a name in config/studies, or the path of a YAML file
site: slurm/site.yaml # the cluster, and where things go on it

# A null takes the site file's value, and failing that the one in brackets.
data: null # the sources' files; written to only by downloads [data]
results: null # runs, scores, figures and reports [results]
cache: null # prepared data, downloaded models and resume checkpoints [<results>/cache]
mirrors: null # other URLs or local paths for the sources' files; see docs/fetching.md
img2dataset: null # a program of your own [one is installed when a list of URLs needs it]
