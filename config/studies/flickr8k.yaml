# Real photographs on a CPU. docs/results.md has its time and scores.
title: Uniform masking on Flickr8k

datasets:
  flickr8k: {source: flickr8k}

# A model this small learns nothing from pixels in minutes, so a frozen network looks for it.
images:
  backbone: {name: timm/resnet18.a1_in1k, size: 160, grid: 2}
model: {width: 64, layers: 2, heads: 4, mlp_ratio: 2, dropout: 0.0, init_std: 0.05}
# For ViLEM's arms, and for `rerank`.
vilem:
  image: {init: facebook/dinov2-small, frozen: true, size: 112, patch: 14, width: 384, layers: 12, heads: 6}
  text: {init: google/bert_uncased_L-2_H-128_A-2, width: 128, layers: 2, heads: 2}
  fusion_blocks: last # as in the recorded runs
  embedding: 128
  init_std: 0.02
  momentum: 0.95
  queue: 1024
  pretrain: {steps: 1000, batch_size: 64, lr: 1.0e-3, warmup: 0.1}
editor: google/bert_uncased_L-2_H-128_A-2
pmi: {keep_fraction: 0.5}

pretrain: {data: [flickr8k], steps: 3000, batch_size: 64, lr: 2.0e-3, mlm_vocabulary: corpus}

tasks:
  retrieval:
    data: flickr8k
    steps: 1000
    batch_size: 32
    negatives: 7
    lr: 1.0e-3
    # 1,000 x 1,000 pairs. Set it to null for all five captions, at five times the scoring time.
    captions_per_image: 1

grid:
  strategies: [uniform]
  rates: [0.15, 0.6]
  finetune_seeds: [0, 1]

compute: {group_finetunes: true}
