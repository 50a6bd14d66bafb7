RECORD_FLAGS = [f"--record={plan.record.runs}"] if plan.record.names else []


if plan.rounds.are_used:

    rule round:
        """End a round of the search or of the looks. The study is then planned again."""
        input:
            demand.of(plan.round_marker),
            lambda _: plan.round_inputs(),
        output:
            touch(plan.round_marker),
        localrule: True

    rule search:
        """Stop at the winners of `tune`, before any test split is scored."""
        input:
            lambda _: plan.round_marker if plan.is_searching else plan.file,
        localrule: True


rule slice_scores:
    """Gather the scores of one config, one task or one seed."""
    input:
        demand.of(plan.out / "{kind}/{name}.csv"),
        runs=lambda w: plan.score_inputs(f"{w.kind}/{w.name}"),
    output:
        plan.out / "{kind,configs|tasks|seeds}/{name}.csv",
    log:
        LOGS / plan.name / "{kind}/{name}.log",
    localrule: True
    conda:
        CONDA
    params:
        manifest=lambda w: plan.out / f"{w.kind}/.{w.name}.json",
        runs=lambda _: paths.runs,
        record=lambda _: RECORD_FLAGS,
    shell:
        "maskmill scores {params.manifest:q} {params.runs:q} {output:q} {params.record:q}"
        " > {log:q} 2>&1"


rule scores:
    """Gather all the study's scores into a table with one row per measurement."""
    input:
        demand.of(plan.table()),
        runs=plan.score_inputs(),
    output:
        scores=in_report(plan.out / "scores.csv"),
        controls=plan.out / "controls.csv",
        facts=plan.out / "facts.json",
        outcomes=plan.out / "outcomes.parquet",
    log:
        LOGS / plan.name / "scores.log",
    localrule: True
    conda:
        CONDA
    params:
        manifest=lambda _: plan.out / "study.json",
        runs=lambda _: paths.runs,
        record=lambda _: RECORD_FLAGS,
    shell:
        "maskmill scores {params.manifest:q} {params.runs:q} {output.scores:q} --whole-study"
        " {params.record:q} > {log:q} 2>&1"


NOTEBOOKS = plan.notebooks(ROOT / "notebooks")

for each in NOTEBOOKS:

    rule:
        name:
            f"notebook_{each.name}"
        input:
            demand.of(plan.out / f"notebooks/{each.name}.ipynb"),
            rules.scores.output,
            source=ancient(each.source),  # Its seal, and not its date, says whether it has changed.
        output:
            plan.out / f"notebooks/{each.name}.ipynb",
            [in_report(plan.out / product) for product in each.products],
        log:
            LOGS / plan.name / f"{each.name}.log",
        localrule: True
        conda:
            CONDA
        params:
            study=subpath(output[0], ancestor=2),
            name=each.name,
        shell:
            "maskmill notebook {input.source:q} {params.study:q} --name {params.name:q}"
            " > {log:q} 2>&1"


rule report:
    """Join the output of all notebooks into one page that opens offline."""
    input:
        demand.of(plan.out / "report.html"),
        rules.scores.output,
        [plan.out / product for each in NOTEBOOKS for product in each.products],
        notebooks=[plan.out / f"notebooks/{each.name}.ipynb" for each in NOTEBOOKS],
    output:
        in_report(plan.out / "report.html"),
        [in_report(plan.out / file) for file in SCORE_TABLE],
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
    """Report on the runs that have finished, in a separate folder, without training."""
    log:
        LOGS / plan.name / "partial.log",
    localrule: True
    conda:
        CONDA
    params:
        study=lambda _: STUDY_FLAGS,
    shell:
        "maskmill partial {params.study:q} 2> {log:q}"
