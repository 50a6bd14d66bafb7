# The demo with uniform at all five rates and rate-matched spans. Its results are in
# results/reference, and are what the notebooks show until you point them at your own.
extends: demo
title: Masking strategies on generated scenes, from ./run --config study=demo-wide

grid:
  include:
    - {strategy: uniform, rate: [0.3, 0.45, 0.75]}
    - {strategy: span_matched}
