# paper-lite with the settings of the first release, so that its runs are found again.
extends: paper-lite

model: {init: timm/vit_base_patch32_384.augreg_in21k_ft_in1k}
images: {fast_resize: false}
pmi: {min_count: 11}
vilem:
  image: {init: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k}
  fusion_blocks: last
  raw_states: false
