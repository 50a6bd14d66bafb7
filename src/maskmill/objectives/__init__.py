"""The losses that a model can be trained with, and the types for writing a loss of your own.

A loss is an nn.Module with the methods `views`, `count` and `loss`, or else with `step_loss`.
api.py describes them. Its constructor may take the keywords in `registry.SUPPLIED`. Its optional
attribute `needs` lists the model's abilities (`models.api.ABILITIES`), "edits" or
"hidden_patches".

A user's loss goes in a module beside the study's file, which gives it a weight with
`pretrain.objectives: {"module:Class": 1}`. A built-in loss has a file here and an entry in
`registry.OBJECTIVES`. If it reads masks, each family's planner must drop it from the arm `no_mlm`.
"""

from maskmill.objectives.api import Output, Outputs, StepData, View

__all__ = ["Output", "Outputs", "StepData", "View"]
