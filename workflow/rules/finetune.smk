rule finetune:
    """Finetune one pretrained model on one task with one seed, and score it."""
    input:
        lambda w: plan.needs(places.runs / w.name),
    output:
        places.runs / "{name}/receipt",
    log:
        LOGS / "train/{name}.log",
    wildcard_constraints:
        name=r"[^/]+-(f\d+|zero_shot)-[0-9a-f]{10}",
    conda:
        CONDA
    threads: plan.study.compute.threads
    params:
        folder=subpath(output[0], parent=True),
        flags=lambda _, output: plan.compute_flags(output[0]),
    shell:
        "maskmill train {params.folder:q} --threads {threads} {params.flags:q} > {log:q} 2>&1"


rule finetune_group:
    """All unfinished finetunes of one pretrained model in one job, to start Python once."""
    input:
        lambda w: plan.needs(*plan.job_folders(places.runs / w.name / f"finetunes-{w.job}")),
    output:
        touch(places.runs / "{name}/finetunes-{job,[0-9a-f]+}"),
    log:
        LOGS / "train/{name}-finetunes-{job}.log",
    conda:
        CONDA
    threads: plan.study.compute.threads
    params:
        folders=lambda _, output: plan.job_folders(output[0]),
        flags=lambda _, output: plan.compute_flags(output[0]),
    shell:
        "maskmill train {params.folders:q} --threads {threads} {params.flags:q} > {log:q} 2>&1"
