# The five strategies on three tasks, on generated scenes, with no download. docs/results.md has its time.
title: Masking strategies on generated scenes

datasets:
  scenes: {source: scenes, sizes: {train: 4000, dev: 100, test: 100}}
  questions: {source: scene_questions, sizes: {train: 3000, dev: 200, test: 200}}
  pairs: {source: scene_pairs, sizes: {train: 3000, dev: 300, test: 300}}

text: {tokenizer: scenes, tagger: scenes, max_tokens: 32}
images: {size: 32, patch: 16}
# At ViLT's init_std of 0.02, a model this narrow stays at chance on matching for all its steps.
model: {width: 48, layers: 2, heads: 3, mlp_ratio: 2, dropout: 0.0, init_std: 0.15}
# For ViLEM's arms, and for `rerank`.
vilem:
  image: {size: 32, patch: 16, width: 48, layers: 1, heads: 3, mlp_ratio: 2}
  text: {width: 48, layers: 2, heads: 3, mlp_ratio: 2}
  fusion_blocks: last # These two are as in the scores of results/reference/vilem.
  raw_states: false
  embedding: 48
  dropout: 0.0
  init_std: 0.1
  momentum: 0.9
  queue: 128
  pretrain: {steps: 1000, batch_size: 32, lr: 4.0e-3, warmup: 0.1, image_lr_factor: 1}
editor: google/bert_uncased_L-2_H-128_A-2
pmi: {keep_fraction: 0.25}

pretrain: {data: [scenes], steps: 1500, batch_size: 32, lr: 5.0e-3}

tasks:
  retrieval:
    data: scenes
    steps: 80
    batch_size: 16
    negatives: 3
    lr: 1.0e-3
    captions_per_image: 3
    zero_shot: true
    vilem: {steps: 100, batch_size: 32, lr: 5.0e-4}
  questions: {data: questions, steps: 250, batch_size: 32, lr: 4.0e-3}
  pairs: {data: pairs, steps: 200, batch_size: 32, lr: 2.0e-3}

grid:
  strategies: [uniform, whole_word, noun_verb, span, pmi]
  rates: [0.15, 0.6]
  finetune_seeds: [0, 1]
  shuffled_control: true

# Three of the paper's claims, restated for these tasks. A study that extends this one keeps those
# whose runs it has.
analysis:
  claims:
    M1_retrieval:
      text: Going from 15% to 60% helps retrieval
      <<: &gain
        a: {strategy: &five [uniform, whole_word, noun_verb, span, pmi], rate: 0.6}
        b: {strategy: *five, rate: 0.15}
        family: gains
        optional: true
      task: retrieval
    M1_questions: {<<: *gain, text: Going from 15% to 60% helps on questions, task: questions}
    M10:
      text: On questions uniform gains more than the other strategies
      a: {strategy: uniform, rate: 0.6}
      b: {strategy: uniform, rate: 0.15}
      minus: {strategy: [whole_word, noun_verb, span, pmi]}
      task: questions
      family: strategies
      optional: true

compute: {accelerator: cpu, group_finetunes: true, group_pretraining: true}
