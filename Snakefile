"""The rules come from the installed maskmill. Add rules of your own below."""

from maskmill.workflow import RULES


include: RULES


rule all:
    """The whole study. Snakemake takes its default target from this file alone."""
    input:
        STUDY_OUTPUTS,
    default_target: True
