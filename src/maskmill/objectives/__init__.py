"""The losses that a model can be trained with, and what a loss of your own is given."""

from maskmill.objectives.api import Output, Outputs, StepData, View

__all__ = ["Output", "Outputs", "StepData", "View"]
