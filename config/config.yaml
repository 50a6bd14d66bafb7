# Override any of these with `--config key=value`.

study: demo # a name in config/studies, or the path of a YAML file
data: data # the sources' files; written to only by downloads
results: results # runs, scores, figures and reports
cache: null # prepared data and downloaded models; null means <results>/cache
mirrors: {} # other URLs or local paths for the sources' files; see docs/fetching.md
img2dataset: null # a program of your own; null installs one when a list of URLs needs it
