"""Keeping Snakemake from deleting outputs that another study may be using.

Snakemake removes a job's outputs before the job starts, and again if the job fails. Neither is
needed here, because our outputs are written atomically and a job leaves a complete one alone.
Snakemake has no hook for this, so its `Job` class is patched.
"""

from collections.abc import Sequence
from typing import Any

_SHARED_RULES = {
    *("download", "download_model", "link_list", "crawl", "shards"),
    *("index", "store_parts", "store", "screen", "features", "edits", "pmi"),
    *("pretrain", "finetune", "finetune_group"),
}


def spare_shared_outputs() -> None:
    """Patch Snakemake so that it never deletes the outputs of the rules that studies share."""
    from snakemake.jobs import Job

    job_class: Any = Job
    if job_class.cleanup.__module__ == __name__:  # It has been patched already.
        return
    original_remove = job_class.remove_existing_output
    original_cleanup = job_class.cleanup

    async def remove_existing_output(job: Any) -> None:
        if job.rule.name not in _SHARED_RULES:
            await original_remove(job)

    async def cleanup(job: Any, skip_outputs: Sequence[Any]) -> None:
        if job.rule.name not in _SHARED_RULES:
            await original_cleanup(job, skip_outputs)

    job_class.remove_existing_output = remove_existing_output
    job_class.cleanup = cleanup
