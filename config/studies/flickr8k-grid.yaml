# Does the paper's conclusion survive matched rates and pretraining noise, on real photographs?
# The settings are flickr8k's, and are frozen. docs/results.md says how they were chosen.
extends: flickr8k
title: Masking strategies on Flickr8k

# As in the paper, span and noun_verb mask more than their nominal rate.
pretrain: {literal_rates: true}

grid:
  strategies: [uniform, whole_word, noun_verb, span, pmi, span_matched, no_mlm]
  rates: [0.15, 0.6]
  pretrain_seeds: [0, 1, 2]
  finetune_seeds: [0]
  include:
    - {strategy: uniform, rate: [0.3, 0.45, 0.75]}

# These three were defined after this grid's test scores had been seen.
analysis: {exploratory: [F1, F2, F3]}

# Its finished runs, which are not trained again. Set this to null to train them yourself.
record: ../../results/reference/flickr8k
compute: {group_pretraining: true}
