rule fetch:
    """Everything that the unfinished runs still need from the network."""
    input:
        plan.downloads(),


rule download:
    """One file of a data source."""
    output:
        places.data / "{source,[^/]+}" / "{name}.zip",
    log:
        LOGS / "download/{source}-{name}.log",
    conda:
        CONDA
    shell:
        "maskmill download {output:q} > {log:q} 2>&1"


rule download_model:
    """One file of a tokenizer or a pretrained network."""
    output:
        places.models / "{model}" / "{name}",
    log:
        LOGS / "download/{model}/{name}.log",
    conda:
        CONDA
    params:
        models=lambda _: places.models,
    shell:
        "maskmill download-model {wildcards.model:q} {wildcards.name:q} {params.models:q}"
        " > {log:q} 2>&1"


rule store:
    """A data set as memory-mapped Arrow, with its text tokenized and tagged."""
    input:
        lambda w: plan.needs(places.cache / "stores" / w.name),
    output:
        places.cache / "stores/{name}/store.json",
    log:
        LOGS / "store/{name}.log",
    conda:
        CONDA
    params:
        folder=subpath(output[0], parent=True),
        data=lambda _: places.data,
        cache=lambda _: places.cache,
    shell:
        "maskmill store {params.folder:q} --data {params.data:q} --cache {params.cache:q}"
        " > {log:q} 2>&1"


rule features:
    """A frozen backbone's feature grid for every image of a store."""
    input:
        lambda w: plan.needs(places.cache / "features" / w.name),
    output:
        places.cache / "features/{name}/features.arrow",
    log:
        LOGS / "features/{name}.log",
    conda:
        CONDA
    threads: 8
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: places.cache,
    shell:
        "maskmill features {params.folder:q} --cache {params.cache:q} --threads {threads}"
        " > {log:q} 2>&1"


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
    params:
        folder=subpath(output[0], parent=True),
        cache=lambda _: places.cache,
    shell:
        "maskmill pmi-groups {params.folder:q} --cache {params.cache:q} > {log:q} 2>&1"
