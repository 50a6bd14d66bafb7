"""The `Family` that describes ViLT. This module loads no torch."""

from maskmill.models.api import Family

VILT = Family(
    build="maskmill.models.vilt.build:build",
    objectives={"mlm": 1.0, "itm": 1.0, "alignment": 0.1},
    offers=("fuse", "embed", "patch_states"),
    cost="maskmill.models.vilt.cost:pass_costs",
    weights_format="weights",
    restore="maskmill.models.vilt.build:restore",
)
