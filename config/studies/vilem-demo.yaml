# ViLEM, its ablations and every notebook, on generated scenes. It downloads one small BERT.
extends: demo
title: ViLEM on generated scenes, from ./run --config study=vilem-demo

datasets:
  questions: null
  pairs: null
  swaps: {source: scene_contrasts}
  clips: {source: scene_clips}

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

# The supplement's claims that compare two arms. It gives no margin, so ours is 0.5 for each recall.
analysis:
  claims:
    V3_30:
      text: Editing 30% of the words gives a lower R@S than editing 15%
      <<: &r_sum {task: retrieval, metric: r_sum, family: vilem, optional: true}
      a: &vilem {strategy: vilem, rate: 0.15}
      b: &at_30 {strategy: vilem, rate: 0.3}
    V3_45:
      text: Editing 45% gives a lower R@S than editing 30%
      <<: *r_sum
      a: *at_30
      b: &at_45 {strategy: vilem, rate: 0.45}
    V3_80:
      text: Editing 80% gives a lower R@S than editing 45%
      <<: *r_sum
      a: *at_45
      b: {strategy: vilem, rate: 0.8}
    V4:
      text: Never editing prepositions and articles lowers R@S
      <<: *r_sum
      a: *vilem
      b: {strategy: vilem_no_function_words, rate: 0.15}
    V5:
      text: Excluding synonyms makes no difference to R@S
      <<: *r_sum
      a: *vilem
      b: {strategy: vilem_no_synonyms, rate: 0.15}
      expect: equivalent
      margin: 3.0
    V7:
      text: ViLEM tells swapped words apart better than its baseline
      <<: *r_sum
      a: *vilem
      b: {strategy: vilem_baseline, rate: 0}
      task: swaps
      metric: text_score
