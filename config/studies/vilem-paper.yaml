# The ViLEM supplement's studies at full size. Model and training are in paper.yaml, under `vilem`.
extends: paper
title: ViLEM at the supplement's scale
note: The model is our reading of ViLEM, whose main paper we did not have.

datasets:
  visual_genome: {largest_regions: 769000} # Table 1
  vqa2: null
  nlvr2: null
  cc12m: {source: cc12m, min_coverage: 0.5}
  winoground: {source: winoground}
  msrvtt: {source: msrvtt}

pretrain: {keep_out: [flickr30k, winoground, msrvtt]}
vilem: {more_data: [cc12m]}

tasks:
  vqa: null
  nlvr2: null
  flickr30k: {train_splits: [train]} # appendix A
  coco: {rerank: {k: 256, by: vilem, compare: true}} # Table 2; 256 is ALBEF's
  winoground: {data: winoground}
  msrvtt: {data: msrvtt}

grid:
  strategies: [vilem, vilem_baseline]
  rates: [0.15, 0.3, 0.45, 0.8] # Table 3
  finetune_seeds: [0]
  include:
    - {strategy: [vilem_no_function_words, vilem_no_synonyms], rate: 0.15} # Table 4
    - {strategy: [vilem_more_data, vilem_baseline_more_data], rate: 0.15} # Table 1
    # Our ViLT, as the joint encoder of Table 2, and for the bridge between the papers.
    - {strategy: uniform, rate: 0.15, task: [coco, winoground]}
    - {strategy: [uniform, uniform_edited], rate: [0.15, 0.45, 0.8], task: flickr30k}
