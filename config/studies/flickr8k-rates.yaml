# Is masking 60% better than 15%, or only faster? Does the strategy matter at equal real rates?
extends: flickr8k-small
title: Masking rates and strategies at equal compute, on Flickr8k
note: Earlier studies, of other models, were scored on this test split.

pretrain: {flops: 5.0e+12}
variants:
  contrastive: null
  long: {pretrain: {flops: 1.5e+13}}

tasks:
  retrieval: {splits: [test], captions_per_image: null}
  # Only the search runs this one. With one caption for each image, it takes a fifth of the time.
  search: {data: flickr8k, splits: [dev], finetune: false, captions_per_image: 1}

grid:
  strategies: [uniform, uniform+long, span]
  rates: [0.15, 0.6]
  pretrain_seeds: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21]
  include: []
  exclude: [{task: search}]

tune:
  over: {pretrain.lr: [5.0e-4, 1.0e-3, 2.0e-3]}
  task: search
