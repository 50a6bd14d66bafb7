# The demo with uniform at all five rates, and spans in both forms. Its scores are in results/reference.
extends: demo
title: Masking strategies on generated scenes, from ./run --config study=demo-wide

pretrain: {literal_rates: true}

grid:
  include:
    - {strategy: uniform, rate: [0.3, 0.45, 0.75]}
    - {strategy: span_matched}
