# At equal steps, masking 60% beats 15%. Does that gain need the image, and does it fade beside a
# contrastive loss? The arms and the steps are those of flickr8k-findings, which suggested both.
# This file is the analysis plan. It was committed before any of its runs was scored on a test split.
# docs/results.md explains the plan, and gives the results.
extends: flickr8k-small
title: Where the gain from masking more comes from, on Flickr8k
note: Earlier models of the same arms, with other seeds, were scored on this test split.

variants:
  contrastive: {pretrain: {steps: 1500}}

tasks:
  # The matching head scores every arm, with or without a contrastive loss.
  retrieval: {splits: [test], captions_per_image: null, scorer: joint}
  # Only the search runs this one. With one caption for each image, it takes a fifth of the time.
  search: {data: flickr8k, splits: [dev], finetune: false, captions_per_image: 1, scorer: joint}

grid:
  strategies: [uniform, uniform+no_image, uniform+contrastive]
  rates: [0.15, 0.6]
  pretrain_seeds: [20, 21, 22, 23, 24, 25, 26, 27]
  include: []
  exclude: [{task: search}]
  baselines: {siglip: google/siglip-base-patch16-224}

tune:
  over: {pretrain.lr: [5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3]}
  task: search

analysis:
  looks: [3, 8]
  variance: moderated
  # In flickr8k-findings, three times the steps gained 6.41 points. So a quarter more gains 1.3.
  margin: 1.3
  claims:
    needs_image:
      text: The gain from 15% to 60% is larger if MLM sees the image
      <<: &gain {a: {strategy: uniform, rate: 0.6}, b: {strategy: uniform, rate: 0.15}, task: retrieval}
      minus: {strategy: uniform+no_image}
    fades:
      text: The gain from 15% to 60% is larger without a contrastive loss than beside one
      <<: *gain
      minus: {strategy: uniform+contrastive}
  contrasts:
    gain: *gain
    gain_without_image:
      a: {strategy: uniform+no_image, rate: 0.6}
      b: {strategy: uniform+no_image, rate: 0.15}
      task: retrieval
    gain_beside_contrastive:
      a: {strategy: uniform+contrastive, rate: 0.6}
      b: {strategy: uniform+contrastive, rate: 0.15}
      task: retrieval

labels:
  no_image: no image
  contrastive: contrastive loss
  siglip: SigLIP

record: ../../results/reference/flickr8k-gain
