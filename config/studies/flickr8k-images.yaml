# Does it matter which patches are hidden? docs/zero-shot.md#an-example-study describes this study.
extends: starter
title: Random against block masking of images, on Flickr8k

datasets:
  mine: null
  flickr8k: {source: flickr8k}

# Each of the 16 cells is encoded from its own crop, so a hidden cell is really unseen.
images:
  backbone: {name: timm/resnet18.a1_in1k, size: 64, grid: 4, crops: true}

pretrain: {data: [flickr8k]}

variants:
  random: {pretrain: {image_masking: {strategy: random, rate: 0.5}}}
  block: {pretrain: {image_masking: {strategy: block, rate: 0.5}}}

# One caption of each image keeps SigLIP's time down on a CPU.
tasks:
  retrieval: {data: flickr8k, splits: [dev], captions_per_image: 1}
  choices: {data: flickr8k, splits: [dev], captions_per_image: 1, wrong_captions: [replace, swap]}

grid:
  strategies: [uniform, uniform+random, uniform+block]
  rates: [0.15]
  baselines: {siglip: google/siglip-base-patch16-224}

labels: {siglip: SigLIP, random: random patches, block: blocks of patches}

analysis:
  claims:
    block_retrieval:
      text: Hiding blocks gives better retrieval than hiding random patches.
      a: {strategy: uniform+block}
      b: {strategy: uniform+random}
      task: retrieval
    block_choices:
      text: Hiding blocks gives better caption choice than hiding random patches.
      a: {strategy: uniform+block}
      b: {strategy: uniform+random}
      task: choices
