# The ViLEM supplement's studies at full size. Model and training are in paper.yaml, under `vilem`.
extends: paper
title: ViLEM at the supplement's scale
note: >-
  The model is our reading of ViLEM, whose main paper we did not have. The ViLT arms are not those
  of the study `paper`: they see about half the pairs twice as often, and finetune without
  Flickr30k's val.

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
    # Our ViLT, as the joint encoder of Table 2, and for the bridge between the papers. It gets
    # ViLEM's data, so docs/vilem.md lists how it differs from the same arms of `paper`.
    - {strategy: uniform, rate: 0.15, task: [coco, winoground]}
    - {strategy: [uniform, uniform_edited], rate: [0.15, 0.45, 0.8], task: flickr30k}

# The supplement's claims that compare two arms. It gives no margin, so ours is 0.5 for each recall.
analysis:
  claims:
    V3_30:
      text: Editing 30% of the words gives a lower R@S than editing 15%
      <<: &r_sum {task: [flickr30k, coco], metric: r_sum, family: vilem, optional: true}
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
      task: winoground
      metric: text_score
