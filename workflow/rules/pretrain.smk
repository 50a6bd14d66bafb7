rule pretrain:
    """Pretrain ViLT with one masking strategy at one rate."""
    input:
        lambda w: plan.needs(places.runs / w.name),
    output:
        # Not the weights: Snakemake deletes the outputs of a job that it thinks failed.
        places.runs / "{name}/receipt",
    log:
        LOGS / "train/{name}.log",
    wildcard_constraints:
        name=r"[^/]+-p\d+-[0-9a-f]{10}",
    # Ahead of finetuning, so that the long jobs do not end up running alone.
    priority: 1
    conda:
        CONDA
    threads: plan.study.compute.threads
    params:
        folder=subpath(output[0], parent=True),
        flags=lambda _: plan.compute_flags(),
    shell:
        "maskmill train {params.folder:q} --threads {threads} {params.flags:q} > {log:q} 2>&1"
