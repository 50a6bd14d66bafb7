"""Keeping Snakemake from deleting what another study may be using.

It removes a job's outputs before the job starts, and again if the job fails. Ours appear whole or
not at all, and a job leaves a whole one alone, so neither is needed. There is no hook for this.
"""

from collections.abc import Sequence
from typing import Any

_SHARED_RULES = {
    *("download", "download_model", "link_list", "crawl", "shards"),
    *("index", "store_parts", "store", "screen", "features", "edits", "pmi"),
    *("pretrain", "finetune", "finetune_group"),
}


def spare_shared_outputs() -> None:
    from snakemake.jobs import Job

    job_class: Any = Job
    if job_class.cleanup.__module__ == __name__:
        return
    own_removal, own_cleanup = job_class.remove_existing_output, job_class.cleanup

    async def remove_existing_output(job: Any) -> None:
        if job.rule.name not in _SHARED_RULES:
            await own_removal(job)

    async def cleanup(job: Any, skip_outputs: Sequence[Any]) -> None:
        if job.rule.name not in _SHARED_RULES:
            await own_cleanup(job, skip_outputs)

    job_class.remove_existing_output, job_class.cleanup = remove_existing_output, cleanup
