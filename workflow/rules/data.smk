rule prepare:
    """Every data set that the study declares, and a notebook with their counts and samples."""
    input:
        plan.out / "notebooks/data.ipynb",


rule index:
    """One pass over a large data set's text, which numbers it for the jobs that share the rest."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "stores" / w.name),
    output:
        touch(paths.cache / "stores/{name}/jobs/indexed"),
    log:
        LOGS / "store/{name}-index.log",
    conda:
        CONDA
    resources:
        **ask.cpu(),
    params:
        folder=subpath(output[0], ancestor=2),
    shell:
        "maskmill store {params.folder:q} --index-only > {log:q} 2>&1"


rule store_parts:
    """One job's share of checking the images, and of tokenizing and tagging the text."""
    input:
        STALE,
        rules.index.output,
    output:
        touch(paths.cache / "stores/{name}/jobs/{job}"),
    log:
        LOGS / "store/{name}-{job}.log",
    wildcard_constraints:
        job=r"\d+-of-\d+",
    conda:
        CONDA
    resources:
        **ask.cpu(),
    params:
        folder=subpath(output[0], ancestor=2),
    shell:
        "maskmill store {params.folder:q} --job {wildcards.job} > {log:q} 2>&1"


rule store:
    """A data set as memory-mapped Arrow. It does whatever the rules above have not."""
    input:
        STALE,
        lambda w: plan.store_inputs(paths.cache / "stores" / w.name),
    output:
        paths.cache / "stores/{name}/store.json",
    log:
        LOGS / "store/{name}.log",
    conda:
        CONDA
    resources:
        **ask.cpu(),
    params:
        folder=subpath(output[0], parent=True),
    shell:
        "maskmill store {params.folder:q} > {log:q} 2>&1"


rule screen:
    """The pretraining examples whose images no task is scored on."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "screens" / w.name),
    output:
        paths.cache / "screens/{name}/screen.json",
    log:
        LOGS / "store/{name}.log",
    conda:
        CONDA
    resources:
        **ask.cpu(),
    params:
        folder=subpath(output[0], parent=True),
    shell:
        "maskmill screen {params.folder:q} > {log:q} 2>&1"


rule notebook_data:
    """Each data set's counts and samples, and the ViLEM supplement's Table 1."""
    input:
        STALE,
        plan.prepared(),
        source=ROOT / "notebooks/data.ipynb",
        manifest=existing(plan.out / "data.json"),
    output:
        plan.out / "notebooks/data.ipynb",
        plan.out / "tables/corpora.csv",
    log:
        LOGS / plan.name / "data.log",
    localrule: True
    conda:
        CONDA
    params:
        study=subpath(output[0], ancestor=2),
    shell:
        "maskmill notebook {input.source:q} {params.study:q} > {log:q} 2>&1"


rule features:
    """A frozen network's outputs for every image of a store."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "features" / w.name),
    output:
        paths.cache / "features/{name}/features.arrow",
    log:
        LOGS / "features/{name}.log",
    conda:
        CONDA
    threads: 8
    resources:
        **ask.cpu(),
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: paths.cache,
    shell:
        "maskmill features {params.folder:q} --cache {params.cache:q} --threads {threads}"
        " > {log:q} 2>&1"


rule edits:
    """A frozen BERT's candidates for every word of a store."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "edits" / w.name),
    output:
        paths.cache / "edits/{name}/edits.json",
    log:
        LOGS / "edits/{name}.log",
    conda:
        CONDA
    threads: min(8, plan.study.compute.threads)
    resources:
        **ask.one_device(),
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: paths.cache,
        accelerator=ask.accelerator,
    shell:
        "maskmill edits {params.folder:q} --cache {params.cache:q} --threads {threads}"
        " --accelerator {params.accelerator} > {log:q} 2>&1"


rule pmi:
    """The PMI table of the pretraining captions, and each caption's groups."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "pmi" / w.name),
    output:
        paths.cache / "pmi/{name}/table.arrow",
    log:
        LOGS / "pmi/{name}.log",
    conda:
        CONDA
    resources:
        **ask.cpu(memory_gb=16),
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: paths.cache,
    shell:
        "maskmill pmi-groups {params.folder:q} --cache {params.cache:q} > {log:q} 2>&1"
