# The base for your own photographs and captions. It runs on a laptop. Extend it, and name your table:
#
#   extends: starter
#   datasets: {mine: {path: captions.csv}}
#
# docs/own-data.md explains the table.
title: Masking 15% or 60% of the words, on your own data

datasets:
  mine: {source: captions, path: captions.csv}

# A two-layer BERT reads the features of a frozen DINOv2. Both are pretrained, so the model learns from
# a few thousand photographs.
images:
  backbone: {name: facebook/dinov2-small, size: 112, grid: 2}
model: {text_init: google/bert_uncased_L-2_H-128_A-2, width: 128, layers: 2, heads: 2, dropout: 0.0}
# For the strategy pmi. The paper's limit on the number of n-grams removes none from a small corpus.
pmi: {keep_fraction: 0.5}

pretrain:
  data: [mine]
  steps: 1200
  batch_size: 64
  lr: 1.0e-3
  mlm_vocabulary: corpus
  # On Flickr8k, the contrastive loss doubles R@1, and the embeddings that it trains are scored in
  # seconds. It also shrinks the effect of the masking rate. To study masking as the masking paper does,
  # set its weight to 0. Every pair of an image and a caption then goes through the model to be scored.
  objectives: {alignment: 0, contrastive: 1}

tasks:
  # All captions of each test image are scored. Set `splits: [dev]` while you tune.
  retrieval: {data: mine, finetune: false}

grid:
  strategies: [uniform]
  rates: [0.15, 0.6]
  pretrain_seeds: [0, 1, 2]

compute: {group_finetunes: true, group_pretraining: true}
