# vilem-paper with the settings of the first release, so that its runs are found again.
extends: vilem-paper
note: >-
  The model is our reading of ViLEM, whose main paper we did not have. The ViLT arms are not those
  of the study `paper-v1`: they finetune without Flickr30k's val.

model: {init: timm/vit_base_patch32_384.augreg_in21k_ft_in1k}
images: {fast_resize: false}
pmi: {min_count: 11}
vilem:
  image: {init: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k}
  fusion_blocks: last
  raw_states: false
datasets:
  visual_genome: {largest_regions: null}
