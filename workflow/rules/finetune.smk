rule finetune:
    """Finetune one pretrained model on one task with one seed, and score it."""
    input:
        STALE,
        lambda w: plan.needs(paths.runs / w.name),
    output:
        update(paths.runs / "{name}/receipt"),
    log:
        LOGS / "train/{name}.log",
    wildcard_constraints:
        name=r"[^/]+-(f\d+|zero_shot)-[0-9a-f]{10}",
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


rule finetune_group:
    """Do all unfinished finetuning runs of a pretrained model in one job, to save start-up time."""
    input:
        STALE,
        lambda w: plan.needs(*plan.job_folders(plan.receipt_of(w))),
    output:
        update(touch(paths.runs / "{name}/finetunes-{job,[0-9a-f]+}")),
    log:
        LOGS / "train/{name}-finetunes-{job}.log",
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
