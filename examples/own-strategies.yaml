# snakemake --cores all --config study=examples/own-strategies.yaml
extends: base
title: Masking by rarity, and by the model's attention
pretrain:
  strategy_options: {power: 0.5}
tasks:
  retrieval: {metrics: [ranks:reciprocal_rank]}
labels: {rarity:rare_matched: Rare words, attention:attended: Attended}
grid:
  strategies: [uniform, rarity:rare_matched, attention:attended]
