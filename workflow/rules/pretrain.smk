rule pretrain:
    """Pretrain one model with one strategy at one rate."""
    input:
        STALE,
        lambda w: plan.needs(paths.runs / w.name),
    output:
        # The output is an empty receipt and not the weights, because Snakemake deletes the outputs
        # of a job that it thinks has failed. Without `update` it would also delete, as a job starts,
        # an output that another study has made meanwhile and is using.
        update(paths.runs / "{name}/receipt"),
    log:
        LOGS / "train/{name}.log",
    wildcard_constraints:
        name=r"[^/]+-p\d+-[0-9a-f]{10}",
    priority: lambda wildcards: -plan.queue_position(plan.receipt_of(wildcards))
    conda:
        CONDA
    threads: plan.study.compute.threads
    resources:
        **ask.training(plan.receipt_of),
    params:
        launcher=lambda _, output: ask.launcher(output[0]),
        folders=lambda _, output: plan.job_folders(output[0]),
        flags=lambda _, output: plan.compute_flags(output[0]),
    shell:
        "{params.launcher:q} maskmill train {params.folders:q} --threads {threads} {params.flags:q}"
        " > {log:q} 2>&1"
