# Override any of these with `--config key=value`.

study: demo # a name in config/studies, or the path of a YAML file
data: data # the sources' files; written to only by downloads
results: results # runs, scores, figures and reports
cache: null # prepared data and downloaded models; null means <results>/cache
