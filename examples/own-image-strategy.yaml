# snakemake --cores all --config study=examples/own-image-strategy.yaml
extends: base
title: Hiding the plainest patches, against hiding random ones
images: {patch: 8}
variants:
  random: {pretrain: {image_masking: {strategy: random}}}
  plain: {pretrain: {image_masking: {strategy: plain_patches:plainest}}}
grid:
  strategies: [uniform, uniform+random, uniform+plain]
