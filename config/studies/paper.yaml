# The grid of "Uniform Masking Prevails in Vision-Language Pretraining" (Verma et al., 2022).
# Each value names its origin: a table or section of that paper; [ViLT], the code of ViLT that the
# paper builds on, where the paper is silent; or [ours], where both are.
title: Uniform masking in vision-language pretraining, at the paper's scale

datasets: # sections 3.2 and 3.3; docs/data.md says where their files go
  coco: {source: coco}
  visual_genome: {source: visual_genome}
  sbu: {source: sbu, min_coverage: 0.5} # [ours] with half the links dead, it is another corpus
  cc3m: {source: cc3m, min_coverage: 0.5} # [ours] likewise
  flickr30k: {source: flickr30k}
  vqa2: {source: vqa2, sizes: {holdout: 1000}} # [ViLT] holds out 1,000 val images
  nlvr2: {source: nlvr2}

text:
  tokenizer: google-bert/bert-base-uncased # Table 3
  max_tokens: 40 # Table 3
  tagger: en_core_web_sm # [ours] the paper names no tagger

images:
  size: 384 # Table 3
  patch: 32 # Table 3
  fast_resize: true # [ours] the same bicubic filter as [ViLT]'s, with other rounding

model:
  width: 768 # Table 3
  layers: 12 # Table 3
  heads: 12 # Table 3
  mlp_ratio: 4 # Table 3
  dropout: 0.1 # Table 3
  init_std: 0.02 # [ViLT]
  # [ViLT] loads timm's jx_vit_base_p32_384, from which this was converted. We could not compare
  # the two files.
  init: google/vit-base-patch32-384

# For `rerank`, and for vilem-paper. We have only ViLEM's supplement: docs/vilem.md gives the
# origin of these values, and of the defaults that are not repeated here.
vilem:
  image: {init: timm/deit_base_patch16_224.fb_in1k, size: 256, patch: 16}
  text: {init: google-bert/bert-base-uncased}
  pretrain: {batch_size: 2048, epochs: 20, augment: true, devices: 32, micro_batch: 64}
editor: google-bert/bert-base-uncased

pmi:
  score: paper # section 2.3
  max_per_length: 800000 # section 2.3
  min_count: 1 # section 2.3 ranks all n-grams. docs/masking.md gives the other reading.

variants:
  # Add pmi+frequent to the grid for the reading of PMI-Masking's authors: counts above 10 only.
  frequent: {pmi: {min_count: 11}}

pretrain:
  data: [visual_genome, coco, sbu, cc3m] # section 3.2
  # [ours] The paper names no such step. Listed here, so that a change of tasks renames no run.
  keep_out: [flickr30k, vqa2, nlvr2]
  batch_size: 4096 # Table 3
  # [ViLT] Table 3 says 10 epochs, as does ViLT's recipe, whose code then runs 25,000 steps
  # (10.4 epochs). A fixed count also keeps dead image links from shortening the run.
  steps: 25000
  devices: 32 # Table 3: 4 nodes of 8
  warmup: 0.1 # Table 3: 2,500 steps, then linear decay
  lr: 1.0e-4 # Table 3
  weight_decay: 0.01 # Table 3
  beta1: 0.9 # [ViLT]
  beta2: 0.98 # [ViLT]
  max_patches: 200 # [ViLT], as are the losses' weights, which are the family's defaults
  literal_rates: true # section 2.3, by which span and noun_verb mask more than the rate
  corruption: {mask: 0.8, random: 0.1, keep: 0.1} # section 2.2

# RandAugment is from section 3.3. Epochs, learning rates, warm-up and weight decay are [ViLT]'s.
tasks:
  vqa:
    <<: &finetuning {epochs: 10, lr: 1.0e-4, warmup: 0.1, weight_decay: 0.01, augment: true}
    data: vqa2
    batch_size: 1024 # Table 1
    micro_batch: 128 # Table 1
    head_lr_factor: 10 # [ViLT]
    min_answer_count: 9 # [ViLT]
    train_splits: [train, val] # [ViLT]
    # [ours] The paper's "dev set" may be either. `test` gives the file for the test server.
    splits: [holdout, test]
  nlvr2:
    <<: *finetuning
    data: nlvr2
    batch_size: 256 # Table 1
    micro_batch: 32 # Table 1
    splits: [test1] # section 3.3 says "test"; [ViLT] reports the public test set
  flickr30k:
    <<: *finetuning
    data: flickr30k
    batch_size: 1024 # Table 1
    micro_batch: 8 # Table 1
    negatives: 15 # [ViLT]
    train_splits: [train, val] # [ViLT]
    splits: [test] # section 3.3
    zero_shot: true # [ours] not in the paper; ViLT's own scores give a check on pretraining
    vilem: {epochs: 10, size: 384, augment: true, micro_batch: 32} # for ViLEM alone
  coco:
    <<: *finetuning
    data: coco
    batch_size: 1024 # [ours] Table 1 has no row for COCO, so as for Flickr30k
    micro_batch: 8 # [ours] likewise
    negatives: 15 # [ViLT]
    train_splits: [train, restval] # [ViLT]
    splits: [test] # section 3.3
    zero_shot: true # [ours] as above
    vilem: {epochs: 5, size: 384, augment: true, micro_batch: 32} # for ViLEM alone

grid:
  strategies: [uniform, whole_word, noun_verb, span, pmi] # section 2.3
  rates: [0.15, 0.3, 0.45, 0.6, 0.75] # section 4
  pretrain_seeds: [0] # [ours] section 4 seems to repeat the finetuning only
  finetune_seeds: [0, 1, 2] # section 4

# The paper's claims beyond F1 to F3, from section 4. "About x" is [ours]: within half of x, and at
# least 0.25. A study that extends this one keeps those claims whose runs it has.
analysis:
  claims:
    M1_vqa:
      text: Going from 15% to 60% helps on VQA
      <<: &gain
        a: {strategy: &five [uniform, whole_word, noun_verb, span, pmi], rate: 0.6}
        b: {strategy: *five, rate: 0.15}
        family: gains
        optional: true
      task: vqa
      split: holdout
    M1_nlvr2: {<<: *gain, text: Going from 15% to 60% helps on NLVR2, task: nlvr2}
    M1_flickr30k: {<<: *gain, text: Going from 15% to 60% helps on Flickr30k, task: flickr30k}
    M1_coco: {<<: *gain, text: Going from 15% to 60% helps on COCO, task: coco}

    M6_uniform:
      text: On VQA uniform gains about 1.6 points
      <<: &about {family: sizes, optional: true, expect: equivalent}
      a: &uniform_60 {strategy: uniform, rate: 0.6}
      b: &uniform_15 {strategy: uniform, rate: 0.15}
      task: vqa
      split: holdout
      by: 1.6
      margin: 0.8
    M6_others:
      text: On VQA the other strategies gain about 1 point
      <<: *about
      a: &others_60 {strategy: &others [whole_word, noun_verb, span, pmi], rate: 0.6}
      b: {strategy: *others, rate: 0.15}
      task: vqa
      split: holdout
      by: 1.0
      margin: 0.5
    M7:
      text: On NLVR2 the strategies but PMI gain about 0.3 points
      <<: *about
      a: {strategy: &not_pmi [uniform, whole_word, noun_verb, span], rate: 0.6}
      b: {strategy: *not_pmi, rate: 0.15}
      task: nlvr2
      by: 0.3
      margin: 0.25
    M8:
      text: Flickr30k's image R@1 gains about 3 points
      <<: [*about, *gain]
      task: flickr30k
      metric: image_r1
      by: 3.0
      margin: 1.5
    M9_flickr30k:
      text: Without noun-verb, Flickr30k's text R@1 gains about 2 points
      <<: *about
      a: &most_60 {strategy: &most [uniform, whole_word, span, pmi], rate: 0.6}
      b: &most_15 {strategy: *most, rate: 0.15}
      task: flickr30k
      metric: text_r1
      by: 2.0
      margin: 1.0
    M9_coco:
      text: Without noun-verb, COCO's R@1 gains about 3 points
      <<: *about
      a: *most_60
      b: *most_15
      task: coco
      metric: [image_r1, text_r1]
      by: 3.0
      margin: 1.5

    M10_vqa:
      text: On VQA uniform gains more than the other strategies
      <<: &lead {a: *uniform_60, b: *uniform_15, minus: {strategy: *others}, family: strategies, optional: true}
      task: vqa
      split: holdout
    M10_text:
      text: On text R@1 uniform gains more than the other strategies
      <<: *lead
      task: [flickr30k, coco]
      metric: text_r1
    M11:
      text: On image R@1 uniform gains as much as the other strategies
      <<: *lead
      task: [flickr30k, coco]
      metric: image_r1
      expect: no_worse
    M14:
      text: At 60% uniform beats the other strategies
      a: *uniform_60
      b: *others_60
      task: [vqa, nlvr2, flickr30k, coco]
      split: [holdout, test1, test]
      family: strategies
      optional: true

compute: # changes no run's name
  accelerator: cuda
  devices: 8 # section 3.3, for finetuning. With fewer GPUs, accumulation makes up the batch.
  micro_batch: 64 # Table 3
  threads: 96 # section 3.2
