# The demo with uniform at all five rates and rate-matched spans. Its scores are in results/reference.
extends: demo
title: Masking strategies on generated scenes, from ./run --config study=demo-wide

grid:
  include:
    - {strategy: uniform, rate: [0.3, 0.45, 0.75]}
    - {strategy: span_matched}
