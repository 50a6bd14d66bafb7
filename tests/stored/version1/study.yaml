# The study that made the files beside it.
version: 1
extends: demo
datasets:
  scenes: {sizes: {train: 4, dev: 2, test: 2}}
  questions: null
  pairs: null
model: {width: 4, heads: 1, layers: 1}
images: {size: 8, patch: 4}
vilem:
  image: {size: 8, patch: 4, width: 4, heads: 1}
  text: {width: 4, heads: 1}
  embedding: 4
  queue: 4
  pretrain: {steps: 2, batch_size: 4}
pmi: {min_count: 3}
pretrain: {steps: 4, batch_size: 4}
tasks:
  questions: null
  pairs: null
  retrieval: {steps: 2, batch_size: 4, zero_shot: false, vilem: null, rerank: {k: 2, by: vilem}}
grid: {strategies: [pmi], rates: [0.15], finetune_seeds: [0], shuffled_control: false}
