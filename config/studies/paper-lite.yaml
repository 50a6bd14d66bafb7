# A part of paper, for about 1,100 A100-hours by `maskmill plan paper-lite`. Its runs are paper's
# own, so paper later trains only the rest.
extends: paper
title: A part of the paper's grid
note: >-
  Part of the paper's grid: all five strategies at 0.15 and 0.60, the other rates for uniform alone,
  and COCO for uniform at those two rates with one finetuning seed.

grid:
  rates: [0.15, 0.6]
  exclude:
    - {task: coco}
  include:
    - {strategy: uniform, rate: [0.3, 0.45, 0.75], task: [vqa, nlvr2, flickr30k]}
    - {strategy: uniform, task: coco, finetune_seed: 0}

tasks:
  coco: {zero_shot: false}
