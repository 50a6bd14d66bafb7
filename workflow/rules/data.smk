rule prepare:
    """Prepare the study's data sets, and run a notebook that shows their counts and samples."""
    input:
        plan.out / "notebooks/data.ipynb",


rule index:
    """Number a large data set's examples, so that several jobs can share its preparation."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "stores" / w.name),
    output:
        update(touch(paths.cache / "stores/{name}/jobs/indexed")),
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
    """Check the images, and tokenize and tag the text, of one job's share of a data set."""
    input:
        STALE,
        rules.index.output,
    output:
        update(touch(paths.cache / "stores/{name}/jobs/{job}")),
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
    """Store a data set as Arrow files, doing any work that `index` and `store_parts` have not."""
    input:
        STALE,
        lambda w: plan.store_inputs(paths.cache / "stores" / w.name),
    output:
        update(paths.cache / "stores/{name}/store.json"),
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
    """List the pretraining examples whose images are not used to score any task."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "screens" / w.name),
    output:
        update(paths.cache / "screens/{name}/screen.json"),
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
    """Show each data set's counts and samples, and rebuild Table 1 of ViLEM's supplement."""
    input:
        demand.of(plan.out / "notebooks/data.ipynb"),
        plan.prepared(),
        source=ROOT / "notebooks/data.ipynb",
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
    """Compute a frozen network's features for every image of a store."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "features" / w.name),
    output:
        update(paths.cache / "features/{name}/features.arrow"),
    log:
        LOGS / "features/{name}.log",
    conda:
        CONDA
    threads: 8
    resources:
        **ask.one_device(),
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: paths.cache,
        accelerator=ask.accelerator,
        hang=ask.hang_flags,
    shell:
        "maskmill features {params.folder:q} --cache {params.cache:q} --threads {threads}"
        " --accelerator {params.accelerator} {params.hang} > {log:q} 2>&1"


rule edits:
    """Have a frozen BERT propose replacements for every word of a store."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "edits" / w.name),
    output:
        update(paths.cache / "edits/{name}/edits.json"),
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
        hang=ask.hang_flags,
    shell:
        "maskmill edits {params.folder:q} --cache {params.cache:q} --threads {threads}"
        " --accelerator {params.accelerator} {params.hang} > {log:q} 2>&1"


rule pmi:
    """Build the PMI table of the pretraining captions, and split each caption into its n-grams."""
    input:
        STALE,
        lambda w: plan.needs(paths.cache / "pmi" / w.name),
    output:
        update(paths.cache / "pmi/{name}/table.arrow"),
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
