"""The losses that a model can be trained with, and the types for writing a loss of your own."""

from maskmill.objectives.api import Output, Outputs, StepData, View

__all__ = ["Output", "Outputs", "StepData", "View"]
