# A small model that learns: a two-layer BERT over frozen DINOv2 features, on a CPU.
# docs/results.md has its time, its scores, and the settings that were tried.
extends: flickr8k
title: Masking and a contrastive loss on Flickr8k's dev split
note: The settings were chosen on this same dev split, so the scores are slightly optimistic.

text: {max_tokens: 24}
images:
  backbone: {name: facebook/dinov2-small, size: 112, grid: 2}
model:
  text_init: google/bert_uncased_L-2_H-128_A-2
  width: 128
  layers: 2
  heads: 2
  mlp_ratio: 4
  dropout: 0.0
  init_std: 0.02

pretrain: {steps: 1500, batch_size: 64, lr: 1.0e-3, objectives: {alignment: 0}}

tasks:
  retrieval: {splits: [dev], finetune: false}

variants:
  # Its steps take longer, so it gets fewer.
  contrastive: {pretrain: {steps: 1200, objectives: {contrastive: 1}}}

grid:
  strategies: [uniform]
  rates: [0.15, 0.6]
  pretrain_seeds: [0, 1, 2]
  finetune_seeds: [0]
  include:
    - {strategy: uniform+contrastive, rate: 0.6}

compute: {group_pretraining: true}
