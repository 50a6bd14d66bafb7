# ViLEM and its baseline on real photographs, from pretrained encoders, on a CPU. They are trained
# once, on the training split, and not finetuned. docs/results.md has the time and scores.
extends: flickr8k
title: ViLEM and its baseline on Flickr8k
note: >-
  The editor is a BERT of two layers, whose wrong words are less plausible than those of
  bert-base-uncased.

tasks:
  retrieval: {captions_per_image: null}
  # ViLT as for flickr8k's retrieval, for Table 2.
  reranked:
    data: flickr8k
    steps: 1000
    batch_size: 32
    negatives: 7
    lr: 1.0e-3
    captions_per_image: 1
    rerank: {k: 32, by: vilem, compare: true}

grid:
  strategies: [vilem, vilem_baseline]
  rates: [0.15]
  finetune_seeds: [0]
  exclude:
    - {task: reranked}
  include:
    - {strategy: uniform, task: reranked}
