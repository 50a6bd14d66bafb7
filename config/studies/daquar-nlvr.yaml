# Questions and reasoning on real data, each beside a model finetuned without images.
# It shares its pretraining run with flickr8k. docs/results.md has its time and scores.
extends: flickr8k
title: DAQUAR and NLVR after pretraining on Flickr8k

datasets:
  daquar: {source: daquar}
  nlvr: {source: nlvr}

# As in flickr8k. The tasks' images are still checked against the pretraining data.
pretrain: {keep_out: []}

tasks:
  retrieval: null
  daquar: &daquar {data: daquar, epochs: 6, batch_size: 64, lr: 1.0e-3, min_answer_count: 3, head_lr_factor: 10}
  daquar_text_only: {<<: *daquar, text_only: true}
  # With NLVR's whole release, train on [train].
  nlvr: &nlvr {data: nlvr, epochs: 10, batch_size: 64, lr: 5.0e-4, train_splits: [dev, hidden]}
  nlvr_text_only: {<<: *nlvr, text_only: true}

grid: {rates: [0.15], finetune_seeds: [0, 1, 2]}
