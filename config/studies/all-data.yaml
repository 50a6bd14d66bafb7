# Every data set of the two papers, for `snakemake fetch` and `snakemake prepare`. Its runs are
# those of paper, which uses none of the four below.
extends: paper
title: The data of both papers

datasets:
  cc12m: {source: cc12m, min_coverage: 0.5}
  flickr8k: {source: flickr8k}
  winoground: {source: winoground}
  msrvtt: {source: msrvtt}
