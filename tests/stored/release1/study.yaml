# Every family, kind of task and option of a batch, for a few steps. Dropout is on, so that the
# losses also pin the order in which random numbers are used.
extends: demo
datasets:
  scenes: {sizes: {train: 12, dev: 4, test: 4}}
  questions: {sizes: {train: 12, dev: 4, test: 4}}
  pairs: {sizes: {train: 12, dev: 4, test: 4}}
  swaps: {source: scene_contrasts, sizes: {dev: 0, test: 4}}
  clips: {source: scene_clips, sizes: {dev: 0, test: 4}}
model: {width: 8, heads: 2, dropout: 0.1}
images: {size: 8, patch: 4}
vilem:
  image: {size: 8, patch: 4, width: 8, heads: 2}
  text: {width: 8, heads: 2}
  embedding: 4
  dropout: 0.1
  queue: 12
  pretrain: {steps: 6, batch_size: 8, warmup: 0.34, image_lr_factor: 0.5, augment: true}
pmi: {min_count: 3}
pretrain: {steps: 6, batch_size: 8, warmup: 0.34, max_patches: 3, literal_rates: true}
tasks:
  retrieval:
    steps: 4
    batch_size: 4
    augment: true
    head_lr_factor: 3
    vilem: {steps: 4, batch_size: 4, size: 12}
  questions: {steps: 4, batch_size: 4, min_answer_count: 1, head_lr_factor: 3}
  pairs: {steps: 4, batch_size: 4, augment: true}
  swaps: {data: swaps}
  clips: {data: clips}
variants:
  other:
    pretrain: {final_rate: 0.9, alignment_weight: 0, neighbour_negatives: true, mlm_vocabulary: corpus}
grid:
  strategies: [pmi, vilem]
  rates: [0.3]
  finetune_seeds: [0]
  shuffled_control: true
  include:
    - strategy: [no_mlm, span+no_image, noun_verb+other, uniform_edited, mine:colours_matched]
      task: swaps
    - {strategy: [vilem_baseline, vilem_no_function_words, vilem_no_synonyms], task: swaps}
