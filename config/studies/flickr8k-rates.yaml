# Is masking 60% better than 15%, or only faster? Does the strategy matter at equal real rates?
# This file is the analysis plan. It was committed before any of its runs was scored on a test split.
# docs/results.md explains the plan, and gives the results.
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
  pretrain_seeds: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
  include: []
  exclude: [{task: search}]
  baselines: {siglip: google/siglip-base-patch16-224}

tune:
  over: {pretrain.lr: [5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3]}
  task: search

analysis:
  looks: [3, 10]
  variance: moderated
  # In flickr8k-findings, three times the steps gained 6.41 points. So a quarter more gains 1.3.
  margin: 1.3
  claims:
    short_budget:
      text: At 5 TFLOPs, masking 60% beats masking 15%
      a: &uniform_60 {strategy: uniform, rate: 0.6}
      b: &uniform_15 {strategy: uniform, rate: 0.15}
      task: retrieval
      family: rates
    long_budget:
      text: At 15 TFLOPs, masking 60% beats masking 15%
      <<: &long_gain {a: {strategy: uniform+long, rate: 0.6}, b: {strategy: uniform+long, rate: 0.15}}
      task: retrieval
      family: rates
    span_15:
      text: At a real rate of 15%, span masking is equivalent to uniform masking
      a: {strategy: span, rate: 0.15}
      b: *uniform_15
      task: retrieval
      expect: equivalent
      family: strategies
    span_60:
      text: At a real rate of 60%, span masking is equivalent to uniform masking
      a: {strategy: span, rate: 0.6}
      b: *uniform_60
      task: retrieval
      expect: equivalent
      family: strategies
  contrasts:
    gain_by_budget: {<<: *long_gain, minus: {strategy: uniform}, task: retrieval}
    more_compute: {a: {strategy: uniform+long}, b: {strategy: uniform}, task: retrieval}
    span_pooled: {a: {strategy: span}, b: {strategy: uniform}, task: retrieval}

labels:
  long: 15 TFLOPs
  siglip: SigLIP

record: ../../results/reference/flickr8k-rates
