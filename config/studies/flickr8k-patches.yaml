# Does hiding half of each image help at equal compute, and do blocks beat random patches?
# This file is the analysis plan. It was committed before any of its runs was scored on a test split.
# docs/results.md explains the plan, and gives the results.
extends: flickr8k-small
title: Hiding half of the image, on Flickr8k
note: Earlier studies, of other models, were scored on this test split.

# Each of the 16 cells is encoded from its own crop, so a hidden cell is really unseen.
images:
  backbone: {name: timm/resnet18.a1_in1k, size: 64, grid: 4, crops: true}

# The contrastive loss alone, as in FLIP.
pretrain: {flops: 5.0e+12, objectives: {mlm: 0, itm: 0, contrastive: 1}}
variants:
  contrastive: null
  random: {pretrain: {image_masking: {strategy: random, rate: 0.5}}}
  block: {pretrain: {image_masking: {strategy: block, rate: 0.5}}}

tasks:
  retrieval: {splits: [test], captions_per_image: null}

grid:
  strategies: [no_mlm, no_mlm+random, no_mlm+block]
  pretrain_seeds: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25]
  include: []
  baselines: {siglip: google/siglip-base-patch16-224}

tune:
  over: {pretrain.lr: [3.0e-4, 1.0e-3, 3.0e-3]}

analysis:
  looks: [8, 16]
  # In flickr8k-findings, three times the steps gained 6.41 points. So a quarter more gains 1.3.
  margin: 1.3
  claims:
    hiding:
      text: At equal FLOPs, hiding a random half of the image beats showing all of it
      a: {strategy: no_mlm+random}
      b: {strategy: no_mlm}
    blocks:
      text: Hiding blocks beats hiding random patches
      a: {strategy: no_mlm+block}
      b: {strategy: no_mlm+random}

labels:
  no_mlm: Whole images
  no_mlm+random: Random half hidden
  no_mlm+block: Blocks hidden
  siglip: SigLIP

record: ../../results/reference/flickr8k-patches
