# Do ViLEM's edits help a model to tell a caption from one with a word replaced, or two swapped?
# This file is the analysis plan. It was committed before any of its runs was scored on a test split.
# docs/results.md explains the plan, and gives the results.
extends: flickr8k-small
title: ViLEM's edits and fine differences in wording, on Flickr8k
note: Earlier runs of ViLEM and its baseline were scored for retrieval on this test split.

# That is 1,014 steps for ViLEM, and three times as many for its baseline.
pretrain: {flops: 1.6e+13}
variants:
  contrastive: null
  short: {pretrain: {flops: null}, vilem: {pretrain: {steps: 1014}}}

tasks:
  # A rule makes the wrong captions from the split's own texts, without the editor.
  choices: {data: flickr8k, splits: [test], wrong_captions: [replace, swap]}
  retrieval: {splits: [test], captions_per_image: null}

grid:
  strategies: [vilem, vilem_baseline, vilem_baseline+short]
  rates: [0.15]
  pretrain_seeds: [10, 11, 12, 13, 14, 15, 16, 17]
  include: []
  baselines: {siglip: google/siglip-base-patch16-224}

tune:
  over: {vilem.pretrain.lr: [3.0e-4, 1.0e-3, 3.0e-3]}
  task: choices

analysis:
  looks: [4, 8]
  # About a tenth of the 22 points by which the baseline beats chance on dev.
  margin: 2
  claims:
    equal_flops:
      text: At equal FLOPs, edits help to choose the right wording
      a: &edits {strategy: vilem, rate: 0.15}
      b: &baseline {strategy: vilem_baseline, rate: 0}
      task: choices
    equal_steps:
      text: At equal steps, edits help to choose the right wording
      a: *edits
      b: &short {strategy: vilem_baseline+short, rate: 0}
      task: choices
  contrasts:
    retrieval_equal_flops: {a: *edits, b: *baseline, task: retrieval}
    retrieval_equal_steps: {a: *edits, b: *short, task: retrieval}

# A record holds none of the data's images, so it has no examples to show.
notebooks: {vilem_examples: null}

labels:
  vilem_baseline: Baseline at equal FLOPs
  vilem_baseline+short: Baseline at equal steps
  siglip: SigLIP

record: ../../results/reference/flickr8k-wording
