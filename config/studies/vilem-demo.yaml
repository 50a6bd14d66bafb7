# ViLEM, its ablations and every notebook, on generated scenes. It downloads one small BERT.
extends: demo
title: ViLEM on generated scenes, from ./run --config study=vilem-demo

datasets:
  questions: null
  pairs: null
  swaps: {source: scene_contrasts}
  clips: {source: scene_clips}

# The settings of its scores in results/reference.
vilem: {fusion_blocks: last, raw_states: false}

tasks:
  questions: null
  pairs: null
  retrieval: {zero_shot: false}
  swaps: {data: swaps}
  clips: {data: clips}
  # ViLT as for the demo's retrieval, for Table 2.
  reranked:
    data: scenes
    steps: 80
    batch_size: 16
    negatives: 3
    lr: 1.0e-3
    captions_per_image: 3
    vilem: {steps: 100, batch_size: 32, lr: 5.0e-4}
    rerank: {k: 10, by: vilem, compare: true}

grid:
  strategies: [vilem, vilem_baseline]
  rates: [0.15, 0.3, 0.45, 0.8]
  finetune_seeds: [0]
  shuffled_control: false
  exclude:
    - {task: reranked}
  include:
    - {strategy: [vilem_no_function_words, vilem_no_synonyms], rate: 0.15, task: retrieval}
    - {strategy: [uniform, uniform_edited], rate: [0.15, 0.6], task: [retrieval, swaps]}
    - {strategy: uniform, rate: 0.15, task: reranked}
