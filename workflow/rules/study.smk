"""The workflow of a study, from data to report. Rules name files, and the package has the logic."""

from pathlib import Path

from snakemake.utils import min_version

from maskmill.workflow import (
    DOWNLOADABLE,
    SCORE_TABLE,
    Requests,
    adapt_executor,
    demand_of,
    fail,
    find_img2dataset,
    finish,
    read_plan,
    start,
    study_flags,
)

min_version("9.27")

ROOT = Path(workflow.basedir)


configfile: ROOT / "config/config.yaml"


plan = read_plan(config, ROOT / "config/studies", workflow.is_main_process)
paths = plan.paths
demand = demand_of(plan)
STALE = demand.of_recipe
LOGS = paths.results / "logs"
CONDA = str(ROOT / "envs/conda.yaml")
IMG2DATASET = find_img2dataset(config, ROOT)
STUDY_FLAGS = study_flags(config, ROOT / "config/studies") if workflow.is_main_process else []
ask = Requests(plan)
adapt_executor(plan, workflow)

if plan.on_slurm and not workflow.is_main_process:
    shell.prefix(ask.shell_prefix())


wildcard_constraints:
    name="[^/]+",
    source="[^/]+",


STUDY_OUTPUTS = [
    plan.out / "report.html",
    plan.out / "scores.csv",
    *(plan.out / f"{name}.csv" for name in plan.slices if name.startswith("configs/")),
]


include: "common.smk"
include: "fetch.smk"
include: "data.smk"
include: "pretrain.smk"
include: "finetune.smk"
include: "analysis.smk"


onstart:
    start(plan, workflow)


onsuccess:
    finish(plan)


onerror:
    fail(plan)
