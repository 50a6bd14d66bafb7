"""Commands that work on a study's runs and their models."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from maskmill.cli.options import Cache, Json, Threads
from maskmill.core.settings import ComputeSettings, TextSettings

app = typer.Typer()
Run = Annotated[Path, Argument(help="A run's folder, under results/runs.")]


@app.command()
def enter(
    run: Run,
    split: Annotated[str, Option(help="The server's name for the split, such as test-dev.")],
    value: Annotated[float, Option(help="The score, in percent.")],
    metric: Annotated[str, Option(help="The name of the metric.")] = "accuracy",
    as_json: Json = False,
) -> None:
    """Record the score that a test server gave a run's predictions."""
    from maskmill.runs.scores import enter_score

    enter_score(run, split, metric, value)
    entered = {"run": run.name, "split": split, "metric": metric, "value": value}
    print(json.dumps(entered) if as_json else "Entered. Run the workflow to update scores.csv.")


@app.command()
def rescore(
    runs: Annotated[
        list[Path],
        Argument(help="Run folders. A pretraining run stands for all its finetuning runs."),
    ],
    cache: Cache = None,
    threads: Threads = 1,
    accelerator: Annotated[
        Literal["auto", "cpu", "cuda"],
        Option(help="The device to score on. auto uses a GPU if there is one."),
    ] = "auto",
    as_json: Json = False,
) -> None:
    """Add per-query outcomes to finished runs that lack them. Their scores do not change."""
    from maskmill.runs import rescore

    compute = ComputeSettings(threads=threads, accelerator=accelerator)
    done = []
    for run in runs:
        is_bare_name = len(run.parts) == 1 and not run.exists()
        folder = Path("results/runs") / run if is_bare_name else run
        for rescored in rescore.rescore(folder, cache, compute):
            done.append(asdict(rescored))
            if not as_json:
                print(rescored)
    message = "Run the study again to update its report."
    print(json.dumps({"runs": done}) if as_json else message)


@app.command()
def export(
    run: Run,
    folder: Annotated[Path, Argument(help="The new folder to write the model to.")],
    as_json: Json = False,
) -> None:
    """Write a run's model and processor as a folder that transformers loads."""
    from maskmill.runs.exchange import export_run

    classes = export_run(run, folder)
    message = f"Wrote {folder}. Load it with ViltProcessor and {' or '.join(classes)}."
    print(json.dumps({"folder": str(folder), "classes": classes}) if as_json else message)


@app.command("import")
def import_(
    source: Annotated[Path, Argument(help="A transformers ViLT folder, or an original .ckpt.")],
    run: Annotated[Path, Argument(help="The new run's folder, or a name under results/runs.")],
    tokenizer: Annotated[
        str, Option(help="The tokenizer to use if the source has none.")
    ] = TextSettings.tokenizer,
    heads: Annotated[
        int | None,
        Option(min=1, help="The number of attention heads in a .ckpt. Default: its width / 64."),
    ] = None,
    answers: Annotated[
        Path | None, Option(help="A file with a VQA .ckpt's answers, one per line, in class order.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Import the weights of another ViLT, to finetune them in a study. No pickled code is run."""
    from maskmill.runs.exchange import import_run

    folder = Path("results/runs") / run if len(run.parts) == 1 else run
    facts = import_run(source, folder, tokenizer, heads, answers)
    message = f"Wrote {folder}. To finetune it, list {folder.name} in a study's grid.imported."
    print(json.dumps({"run": str(folder)} | facts) if as_json else message)
