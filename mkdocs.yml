# `mkdocs build --strict` writes site/ and checks every link. `mkdocs serve` serves it with search.
site_name: maskmill
site_description: Studies of masking in vision-language pretraining
use_directory_urls: false # so that site/index.html also opens without a server

theme:
  name: readthedocs
  highlightjs: false # It would be loaded from the network.
  navigation_depth: 2
extra_css: [style.css]
markdown_extensions:
  - codehilite: {noclasses: true, guess_lang: false}
  - toc: {permalink: "#"}

hooks: [docs/reference.py] # generates the reference pages
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Try it: [quickstart.md, concepts.md, workflow.md, notebooks.md]
  - Use your data: [own-data.md, zero-shot.md, data.md]
  - Test your idea: [studies.md, rounds.md, extending.md, losses.md, image-masking.md, training.md, compute.md, checkpoints.md]
  - Read the results: [analysis.md, statistics.md, outcomes.md, models.md, sharing.md]
  - Run on a cluster: [cluster.md]
  - Reproduce the papers: [papers.md, fetching.md, masking.md, vilt.md, vilem.md, results.md, performance.md]
  - Reference: [study-keys.md, site-keys.md, commands.md, python-api.md, development.md]
