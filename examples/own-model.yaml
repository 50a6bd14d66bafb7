# snakemake --cores all --config study=examples/own-model.yaml
extends: base
title: Cross-attention against ViLT
variants:
  cross:
    family: cross_attention:FAMILY
    model: {options: {image_layers: 1}}
grid:
  strategies: [uniform, uniform+cross]
