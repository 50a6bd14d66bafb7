# The masking paper's three findings, and seven questions that the papers left open, on Flickr8k's
# test split. This file is the analysis plan: it was committed before any of its runs was scored on
# a test split. Whatever was added later is listed in `analysis.exploratory`.
# docs/results.md explains the plan, and gives the results.
extends: flickr8k-small
title: Masking rates and strategies on Flickr8k
note: >-
  An earlier grid of a weaker model was scored on this test split, and suggested F1 and F3.

datasets:
  daquar: {source: daquar}
# As in flickr8k-small. DAQUAR's images are still checked against the pretraining data.
# As in the paper, span and noun_verb mask more than their nominal rate.
pretrain: {keep_out: [], literal_rates: true}

tasks:
  retrieval: {splits: [test]}
  # DAQUAR's training settings were chosen on its dev split, by the mean accuracy of the two tasks.
  daquar: &daquar
    {data: daquar, epochs: 24, batch_size: 64, lr: 1.0e-3, beta2: 0.9, min_answer_count: 3, head_lr_factor: 10}
  daquar_text_only: {<<: *daquar, text_only: true}

variants:
  long: {pretrain: {steps: 4500, snapshots: [1500, 3000]}}
  masks: {pretrain: {objectives: {edit_detection: 0, mlm: 1}}}
  light: {pretrain: {objectives: {edit_detection: 0.1}}}

grid:
  strategies: [uniform, whole_word, noun_verb, span, pmi]
  rates: [0.15, 0.6]
  # On dev, uniform gained 3.13 points, with a standard deviation of 1.03 between seeds. For 80% power,
  # `seeds_needed` asks for 4 seeds for that gain, and for 5 for F2 at the margin below.
  pretrain_seeds: [0, 1, 2, 3, 4]
  exclude:
    - {task: [daquar, daquar_text_only]}
  include:
    - &three_seeds {strategy: uniform, rate: [0, 0.3, 0.45, 0.75, 0.9], task: retrieval, pretrain_seed: [0, 1, 2]}
    - {<<: *three_seeds, strategy: [span_matched, noun_verb_matched], rate: 0.15}
    - {<<: *three_seeds, strategy: [uniform+no_image, uniform+long, uniform+contrastive], rate: [0.15, 0.6]}
    - {<<: *three_seeds, strategy: [vilem_baseline, vilem+masks, vilem, vilem+light], rate: 0.15}
    - {<<: *three_seeds, rate: 0.6, task: [daquar, daquar_text_only]}

analysis:
  margin: 1.5 # half of the gain on dev, rounded down
  headline: [F1, F2, F3]

  # One claim or two for each question. They are one family, and F1 to F3 are the other.
  claims:
    Q1_rise:
      text: Masking 60% beats masking nothing
      a: &uniform_60 {strategy: uniform, rate: 0.6}
      b: {strategy: uniform, rate: 0}
      task: retrieval
    Q1_fall:
      text: Masking 90% is worse than masking 60%
      a: {strategy: uniform, rate: 0.9}
      b: *uniform_60
      task: retrieval
      expect: lower
    Q2_span:
      text: At a real rate of 15%, span masking is equivalent to uniform masking
      a: {strategy: span_matched, rate: 0.15}
      b: &uniform_15 {strategy: uniform, rate: 0.15}
      task: retrieval
      expect: equivalent
    Q2_noun_verb:
      text: At a real rate of 15%, noun-verb masking is equivalent to uniform masking
      a: {strategy: noun_verb_matched, rate: 0.15}
      b: *uniform_15
      task: retrieval
      expect: equivalent
    Q3:
      text: The gain from 15% to 60% is larger if MLM sees the image
      a: *uniform_60
      b: *uniform_15
      minus: {strategy: uniform+no_image}
      task: retrieval
    Q4:
      text: 60% still beats 15% after three times as many steps
      <<: &long_gain {a: {strategy: uniform+long, rate: 0.6}, b: {strategy: uniform+long, rate: 0.15}}
      task: retrieval
    Q5:
      text: 60% still beats 15% beside a contrastive loss
      a: {strategy: uniform+contrastive, rate: 0.6}
      b: {strategy: uniform+contrastive, rate: 0.15}
      task: retrieval
    Q6_edits:
      text: Edits help the dual encoder
      a: &edits {strategy: vilem, rate: 0.15}
      b: &baseline {strategy: vilem_baseline, rate: 0}
      task: retrieval
    Q6_masks:
      text: Edits help the dual encoder more than masks do
      a: *edits
      b: &masks {strategy: vilem+masks, rate: 0.15}
      task: retrieval
    Q7:
      text: The image helps on DAQUAR
      a: {task: daquar}
      b: {task: daquar_text_only}

  # These estimates describe the answers. They are not corrected.
  contrasts:
    Q1_15: {a: *uniform_15, b: *uniform_60, task: retrieval}
    Q1_30: {a: {strategy: uniform, rate: 0.3}, b: *uniform_60, task: retrieval}
    Q1_45: {a: {strategy: uniform, rate: 0.45}, b: *uniform_60, task: retrieval}
    Q1_75: {a: {strategy: uniform, rate: 0.75}, b: *uniform_60, task: retrieval}
    Q2_span_unmatched: {a: {strategy: span, rate: 0.15}, b: *uniform_15, task: retrieval}
    Q2_noun_verb_unmatched: {a: {strategy: noun_verb, rate: 0.15}, b: *uniform_15, task: retrieval}
    Q3_gain_without_image:
      a: {strategy: uniform+no_image, rate: 0.6}
      b: {strategy: uniform+no_image, rate: 0.15}
      task: retrieval
    Q4_step1500: {<<: *long_gain, task: retrieval_step1500}
    Q4_step3000: {<<: *long_gain, task: retrieval_step3000}
    Q4_change: {<<: *long_gain, minus: {strategy: uniform}, task: retrieval}
    Q6_masks_alone: {a: *masks, b: *baseline, task: retrieval}
    Q6_light: {a: {strategy: vilem+light, rate: 0.15}, b: *baseline, task: retrieval}

# A record holds none of the data's images, so it has no examples to show.
notebooks: {vilem_examples: null}

labels:
  long: 4,500 steps
  light: a tenth of the weight
  masks: masks for edits
  no_image: no image
  contrastive: contrastive
  daquar: DAQUAR
  daquar_text_only: DAQUAR, text only

# Its finished runs, which are not trained again. Set this to null to train them yourself.
record: ../../results/reference/flickr8k-findings
