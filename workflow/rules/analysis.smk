# Each notebook in notebooks/, in the report's order, with the files that it writes.
NOTEBOOKS = {
    "figure1": ["figures/figure1.png", "figures/figure1.pdf"],
    "figure2": ["figures/figure2.png", "figures/figure2.pdf"],
    "table4": ["tables/table4.csv"],
}


rule config_scores:
    """The scores of one config, over all tasks and seeds."""
    input:
        runs=lambda w: plan.score_inputs(w.name),
        manifest=plan.out / "configs/.{name}.json",
    output:
        plan.out / "configs/{name}.csv",
    log:
        LOGS / plan.name / "configs/{name}.log",
    conda:
        CONDA
    params:
        runs=lambda _: places.runs,
    shell:
        "maskmill scores {input.manifest:q} {params.runs:q} {output:q} > {log:q} 2>&1"


rule scores:
    """One row per measurement."""
    input:
        runs=plan.score_inputs(),
        manifest=plan.out / "study.json",
    output:
        scores=plan.out / "scores.csv",
        controls=plan.out / "controls.csv",
        facts=plan.out / "facts.json",
    log:
        LOGS / plan.name / "scores.log",
    conda:
        CONDA
    params:
        runs=lambda _: places.runs,
    shell:
        "maskmill scores {input.manifest:q} {params.runs:q} {output.scores:q} --whole-study"
        " > {log:q} 2>&1"


for notebook_name, products in NOTEBOOKS.items():

    rule:
        name:
            f"notebook_{notebook_name}"
        input:
            source=ROOT / f"notebooks/{notebook_name}.ipynb",
            scores=plan.out / "scores.csv",
            manifest=plan.out / "study.json",
        output:
            plan.out / f"notebooks/{notebook_name}.ipynb",
            [plan.out / product for product in products],
        log:
            LOGS / plan.name / f"{notebook_name}.log",
        conda:
            CONDA
        params:
            study=subpath(input.scores, parent=True),
        shell:
            "maskmill notebook {input.source:q} {params.study:q} > {log:q} 2>&1"


rule report:
    """One page with every notebook's output, which opens offline."""
    input:
        rules.scores.output,
        [plan.out / product for products in NOTEBOOKS.values() for product in products],
        manifest=plan.out / "study.json",
        notebooks=[plan.out / f"notebooks/{name}.ipynb" for name in NOTEBOOKS],
    output:
        plan.out / "report.html",
    log:
        LOGS / plan.name / "report.log",
    conda:
        CONDA
    params:
        study=subpath(output[0], parent=True),
    shell:
        "maskmill report {params.study:q} {input.notebooks:q} > {log:q} 2>&1"
