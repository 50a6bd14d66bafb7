# One question about generated scenes, with no download. The report compares a variant with the arm
# that it varies, so the study needs no claim of its own. docs/results.md has its time and its answer.
extends: demo
title: Should the contrastive loss read the masked caption too?

datasets: {questions: null, pairs: null}

# MLM reads the masked caption. The contrastive loss reads the clean one, except in the variant.
pretrain:
  steps: 400
  objectives: {mlm: 1, contrastive: 1, itm: 0, alignment: 0}
variants:
  masked: {pretrain: {masked_inputs: [contrastive]}}
labels: {uniform+masked: Masking in both losses}

tasks:
  retrieval: {finetune: false, zero_shot: false}
  questions: null
  pairs: null

grid:
  strategies: [uniform, uniform+masked]
  rates: [0.6]
  pretrain_seeds: [0, 1, 2, 3, 4, 5]
  finetune_seeds: [0]
  shuffled_control: false
