rule slice_scores:
    """The scores of one config, one task or one seed."""
    input:
        runs=lambda w: plan.score_inputs(f"{w.kind}/{w.name}"),
        manifest=plan.out / "{kind}/.{name}.json",
    output:
        plan.out / "{kind,configs|tasks|seeds}/{name}.csv",
    log:
        LOGS / plan.name / "{kind}/{name}.log",
    localrule: True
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
    localrule: True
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
        localrule: True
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
    localrule: True
    conda:
        CONDA
    params:
        study=subpath(output[0], parent=True),
    shell:
        "maskmill report {params.study:q} {input.notebooks:q} > {log:q} 2>&1"


rule partial:
    """A report on the runs that have finished, in a folder of its own. It trains nothing."""
    log:
        LOGS / plan.name / "partial.log",
    localrule: True
    conda:
        CONDA
    params:
        notebooks=lambda _: ROOT / "notebooks",
        study=lambda _: STUDY_FLAGS,
    shell:
        "maskmill partial {params.notebooks:q} {params.study:q} 2> {log:q}"
