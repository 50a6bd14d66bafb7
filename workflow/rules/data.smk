rule prepare:
    """Every data set that the study declares, and a notebook with their counts and samples."""
    input:
        plan.out / "notebooks/data.ipynb",


rule index:
    """One pass over a large data set's text, which numbers it for the jobs that share the rest."""
    input:
        lambda w: plan.needs(places.cache / "stores" / w.name),
    output:
        touch(places.cache / "stores/{name}/jobs/indexed"),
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
        rules.index.output,
    output:
        touch(places.cache / "stores/{name}/jobs/{job}"),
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
        lambda w: plan.store_inputs(places.cache / "stores" / w.name),
    output:
        places.cache / "stores/{name}/store.json",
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
        lambda w: plan.needs(places.cache / "screens" / w.name),
    output:
        places.cache / "screens/{name}/screen.json",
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
        plan.prepared(),
        source=ROOT / "notebooks/data.ipynb",
        manifest=plan.out / "data.json",
    output:
        plan.out / "notebooks/data.ipynb",
        plan.out / "tables/corpora.csv",
    log:
        LOGS / plan.name / "data.log",
    localrule: True
    conda:
        CONDA
    params:
        study=subpath(input.manifest, parent=True),
    shell:
        "maskmill notebook {input.source:q} {params.study:q} > {log:q} 2>&1"


rule features:
    """A frozen network's outputs for every image of a store."""
    input:
        lambda w: plan.needs(places.cache / "features" / w.name),
    output:
        places.cache / "features/{name}/features.arrow",
    log:
        LOGS / "features/{name}.log",
    conda:
        CONDA
    threads: 8
    resources:
        **ask.cpu(),
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: places.cache,
    shell:
        "maskmill features {params.folder:q} --cache {params.cache:q} --threads {threads}"
        " > {log:q} 2>&1"


rule edits:
    """A frozen BERT's candidates for every word of a store."""
    input:
        lambda w: plan.needs(places.cache / "edits" / w.name),
    output:
        places.cache / "edits/{name}/edits.json",
    log:
        LOGS / "edits/{name}.log",
    conda:
        CONDA
    threads: min(8, plan.study.compute.threads)
    resources:
        **ask.one_device(),
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: places.cache,
        accelerator=plan.study.compute.accelerator,
    shell:
        "maskmill edits {params.folder:q} --cache {params.cache:q} --threads {threads}"
        " --accelerator {params.accelerator} > {log:q} 2>&1"


rule pmi:
    """The PMI table of the pretraining captions, and each caption's groups."""
    input:
        lambda w: plan.needs(places.cache / "pmi" / w.name),
    output:
        places.cache / "pmi/{name}/table.arrow",
    log:
        LOGS / "pmi/{name}.log",
    conda:
        CONDA
    resources:
        **ask.cpu(memory_gb=16),
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: places.cache,
    shell:
        "maskmill pmi-groups {params.folder:q} --cache {params.cache:q} > {log:q} 2>&1"
