"""The losses that a model can be trained with, and the types for writing a loss of your own.

A loss is an nn.Module with the methods `views`, `count` and `loss`, or else with `step_loss`.
api.py describes them. Its constructor may take `width` and `vocabulary`. Its optional attribute
`needs` lists abilities of the model (`models.api.ABILITIES`), or "edits".

A study names a user's loss as `module:Class`. A built-in one has a file here and an entry in
`registry.OBJECTIVES`. If it reads masks, see also `_weights_without_masks` in planning/standard.py.
"""

from maskmill.objectives.api import Output, Outputs, StepData, View

__all__ = ["Output", "Outputs", "StepData", "View"]
