"""The `Family` that describes ViLEM, and the names of its arms. This module loads no torch."""

from maskmill.models.api import Family
from maskmill.models.vilem.settings import VilemSettings

BASELINE = "vilem_baseline"  # the arm that edits no words
MORE_DATA_SUFFIX = "_more_data"  # marks an arm that is also pretrained on vilem.more_data
# The arms that edit words, each with the keywords that it passes to `Editing`.
EDITING_OPTIONS: dict[str, dict[str, bool]] = {
    "vilem": {},
    "vilem_no_function_words": {"function_words": False},
    "vilem_no_synonyms": {"synonyms": False},
}
TEXT_OBJECTIVES = ("mlm", "edit_detection")  # the objectives that read a corrupted text

VILEM = Family(
    build="maskmill.models.vilem.build:build",
    objectives={"contrastive": 1.0, "edit_detection": 1.0},
    settings=VilemSettings,
    offers=("embed",),
    image_form="squares",
    schedule="cosine",
    weights_format="dual_weights",
    restore="maskmill.models.vilem.build:restore",
    objective_overrides={
        "contrastive": "maskmill.objectives.vilem:MomentumContrastive",
        "edit_detection": "maskmill.objectives.vilem:TwoPathEditDetection",
        "mlm": "maskmill.objectives.vilem:TwoPathMaskedWords",
    },
    arms=tuple(
        name + suffix for suffix in ("", MORE_DATA_SUFFIX) for name in (*EDITING_OPTIONS, BASELINE)
    ),
)
