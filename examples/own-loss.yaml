# snakemake --cores all --config study=examples/own-loss.yaml
extends: base
title: Two losses of our own
variants:
  order: {pretrain: {objectives: {word_order:WordOrder: 0.5}}}
  sigmoid: {pretrain: {objectives: {sigmoid:Sigmoid: 0.2}}}
grid:
  strategies: [uniform, uniform+order, uniform+sigmoid]
