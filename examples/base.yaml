# What the examples share: the demo's retrieval, at one rate.
extends: demo
datasets: {questions: null, pairs: null}
tasks: {questions: null, pairs: null}
grid:
  strategies: [uniform]
  rates: [0.6]
  finetune_seeds: [0]
  shuffled_control: false
