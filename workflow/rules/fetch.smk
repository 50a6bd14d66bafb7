# Only these rules use the network. They run locally, because a compute node may have no network.


rule fetch:
    """Download the files that the study's data sets and models need, and list any still missing."""
    input:
        plan.downloads(),
    log:
        LOGS / plan.name / "fetch.log",
    localrule: True
    conda:
        CONDA
    params:
        study=lambda _: STUDY_FLAGS,
    shell:
        "maskmill data verify {params.study:q} --quick 2> {log:q}"


rule verify:
    """Check the hash of every downloaded file, for example after a copy to another machine."""
    log:
        LOGS / plan.name / "verify.log",
    localrule: True
    conda:
        CONDA
    params:
        study=lambda _: STUDY_FLAGS,
    shell:
        "maskmill data verify {params.study:q} 2> {log:q}"


rule download:
    """Download one file of a data source."""
    input:
        demand.of(paths.data / "{file}"),
    output:
        update(paths.data / "{file}"),
    log:
        LOGS / "download/{file}.log",
    wildcard_constraints:
        file=DOWNLOADABLE,
    localrule: True
    conda:
        CONDA
    params:
        url=lambda _, output: plan.data.url_of(output[0]),
    shell:
        "maskmill download {output:q} {params.url:q} > {log:q} 2>&1"


rule download_model:
    """Download one file of a tokenizer or a pretrained network."""
    input:
        demand.of(paths.models / "{model}" / "{name}"),
    output:
        update(paths.models / "{model}" / "{name}"),
    log:
        LOGS / "download/{model}/{name}.log",
    localrule: True
    conda:
        CONDA
    params:
        models=lambda _: paths.models,
    shell:
        "maskmill download-model {wildcards.model:q} {wildcards.name:q} {params.models:q}"
        " > {log:q} 2>&1"


rule install_img2dataset:
    """Install img2dataset in its own environment, because its requirements conflict with ours."""
    output:
        ROOT / ".venv-img2dataset/maskmill-pins",
    log:
        LOGS / "download/img2dataset.log",
    localrule: True
    conda:
        CONDA
    params:
        script=lambda _: ROOT / "envs/install.py",
    shell:
        "python {params.script:q} img2dataset > {log:q} 2>&1"


rule link_list:
    """Split a list of URLs into pieces, one for each shard."""
    input:
        lambda w: [file.path for file in plan.data.crawling(w.source).downloads()],
    output:
        update(paths.data / "{source}/{source}-links/links.json"),
    log:
        LOGS / "download/{source}/links.log",
    localrule: True
    conda:
        CONDA
    params:
        listing=lambda w: plan.data.crawling(w.source).links.path,
        shards=lambda w: plan.data.crawling(w.source).paths["shards"],
    shell:
        "maskmill link-list {params.listing:q} {params.shards:q} > {log:q} 2>&1"


rule crawl:
    """Download one job's share of the images in a list of URLs."""
    input:
        rules.link_list.output,
        [] if config.get("img2dataset") else rules.install_img2dataset.output,
    output:
        update(touch(paths.data / "{source}/{source}-links/{job}")),
    log:
        LOGS / "download/{source}/crawl-{job}.log",
    wildcard_constraints:
        job=r"\d+-of-\d+",
    localrule: True
    conda:
        CONDA
    params:
        flags=lambda w: plan.data.crawling(w.source).crawl_flags(IMG2DATASET),
    shell:
        "maskmill crawl {params.flags:q} --job {wildcards.job} > {log:q} 2>&1"


rule shards:
    """Finish a crawl or download ready-made shards, and accept them if they hold enough images."""
    input:
        demand.of(paths.data / "{source}/{source}-shards/crawl.json"),
        lambda w: plan.data.crawling(w.source).crawl_receipts(),
    output:
        update(paths.data / "{source}/{source}-shards/crawl.json"),
    log:
        LOGS / "download/{source}/coverage.log",
    localrule: True
    conda:
        CONDA
    params:
        flags=lambda w: plan.data.crawling(w.source).crawl_flags(IMG2DATASET),
    shell:
        "maskmill crawl {params.flags:q} > {log:q} 2>&1"
