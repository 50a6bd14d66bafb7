"""`./run bench --out FILE`, or `python -m benchmarks.speed`. A ratio above 1 is in our favour."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from maskmill.training import hardware

from . import checks, feeding, material, models, studies
from .timing import Setup

# By row: our aim for the ratio on a CPU, and on a GPU. By default, the rows with an aim are run.
_TARGETS: dict[str, tuple[float | None, float | None]] = {
    "pretrain_demo": (4, None),
    "pretrain_small": (4, None),
    "score_small": (4, None),
    "pretrain_base": (None, 3),
    "finetune_base": (None, 1.4),
    "score_base": (None, 2),
    "memory_base": (None, None),
    "image_masking": (1.54, 1.54),  # at most 0.65 of the time
    "run_overhead": (2, None),
    "runs_an_hour": (None, 500),  # This aim is for our own figure, and not for the ratio.
    "masking": (10, None),
    "loader": (2.3, 2.3),
    "loader_neighbours": (3, None),
    "loader_both_options": (3, None),
}


def _rows(given: material.Material, setup: Setup) -> dict[str, Callable[[], dict[str, Any]]]:
    store = given.mixed
    gpu = setup.on_gpu
    return {
        "pretrain_demo": partial(models.pretrain, store, models.DEMO, 32, setup),
        "pretrain_base": partial(
            models.pretrain, store, models.base(setup), 64 if gpu else 8, setup
        ),
        "finetune_base": partial(models.finetune, store, 8 if gpu else 2, setup),
        "pretrain_small": partial(models.pretrain, store, models.SMALL, 64, setup),
        "score_small": partial(
            models.score, store, models.SMALL, 8, *(64, 64) if setup.small else (512, 128), setup
        ),
        "score_base": partial(
            models.score, store, models.base(setup), 4, *(256, 128) if gpu else (8, 8), setup
        ),
        "memory_base": partial(models.memory, store, 64 if gpu else 8, setup),
        "image_masking": partial(models.image_masking, store, 64 if gpu else 8, setup),
        "run_overhead": partial(studies.overhead, setup),
        "runs_an_hour": partial(studies.runs_an_hour, store, setup),
        "masking": partial(feeding.masking, store, setup),
        "loader": partial(feeding.loader, given.even, False, True, setup),
        "loader_neighbours": partial(feeding.loader, given.even, True, False, setup),
        "loader_both_options": partial(feeding.loader, given.even, True, True, setup),
    }


def _flickr8k(parser: argparse.ArgumentParser, named: Path | None) -> Path | None:
    usual = (
        studies.ROOT / "data",
        Path(os.environ.get("MASKMILL_TEST_DATA", studies.ROOT.parent / "shared/data")),
    )
    for folder in (f for data in ([named] if named else usual) for f in (data / "flickr8k", data)):
        if all((folder / f"Flickr8k_{name}.zip").is_file() for name in ("text", "Dataset")):
            return folder
    if named:
        parser.error(f"--data {named}: Flickr8k's two zip files are not there.")
    print("Flickr8k is not here: `./run fetch --config study=flickr8k` gets it, or give --data.")
    return None


def _line(row: dict[str, Any]) -> str:
    told = {
        "ceiling": "ceiling {:.2f}",
        "matmul_share": "{:.0%} of the matmul rate",
        "slowest": "{}",
        "how": "{}",
        "cores_per_h100": "{} cores per H100",
    }
    notes = "; ".join(text.format(row[key]) for key, text in told.items() if key in row)
    target = row["target"]
    reached = row["ours" if row["name"] == "runs_an_hour" else "ratio"]
    met = ("met" if reached >= target else "NOT MET") if target else ""
    return (
        f"{row['name']:<20}{row['ratio']:6.2f}{target or '':>7} {met:<8}{row['ours']:11,.2f}"
        f"{row['peer']:11,.2f} {row['unit']:<15}{notes}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("./run bench", description=__doc__)
    parser.add_argument("--out", type=Path, help="where to write the JSON")
    parser.add_argument("--rows", nargs="+", choices=_TARGETS, metavar="NAME")
    parser.add_argument("--data", type=Path, help="the folder with Flickr8k")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--small", action="store_true", help="try the rows out on a tiny model")
    parser.add_argument("--check", action="store_true", help="first run the GPU's tests")
    options = parser.parse_args()
    if options.out and (options.out.is_dir() or not options.out.absolute().parent.is_dir()):
        parser.error(f"--out {options.out}: name a file in a folder that exists.")
    device = torch.device("cuda" if torch.cuda.is_available() and not options.cpu else "cpu")
    if options.check and device.type != "cuda":
        parser.error("--check runs the GPU's tests, and there is no GPU.")
    setup = Setup(device, 0 if options.small else 8, options.small)
    hardware.tune_cpu()  # as a training job does; it applies to both sides
    with tempfile.TemporaryDirectory() as folder:
        count = 64 if options.small else material.EXAMPLES
        given = material.prepare(Path(folder), _flickr8k(parser, options.data), count)
        report: dict[str, Any] = {
            "device": torch.cuda.get_device_name() if setup.on_gpu else hardware.machine_name(),
            "threads": torch.get_num_threads(),
            "precision": "bf16, and fp16 for scoring" if setup.on_gpu else "fp32",
            "peer": f"transformers {transformers.__version__}",
            "material": given.origin + "; A TINY MODEL, so these are no results" * options.small,
        }
        print("; ".join(f"{key}: {value}" for key, value in report.items()))
        print(f"{'row':<20} ratio target {'':<8}{'ours':>11}{'peer':>11}")
        if options.check:
            report["checks"] = checks.run(given.mixed)
        rows = _rows(given, setup)
        report["rows"] = []
        targets = {name: aims[setup.on_gpu] for name, aims in _TARGETS.items()}
        chosen = options.rows or [name for name, target in targets.items() if target]
        if "run_overhead" in chosen and not studies.has_workflow():
            print("run_overhead is left out, as it needs Snakemake.")
            chosen.remove("run_overhead")
        for name in chosen:
            report["rows"].append({"name": name, "target": targets[name]} | rows[name]())
            print(_line(report["rows"][-1]), flush=True)
        if "loader" in chosen:
            report["milliseconds_an_image"] = feeding.image_times(given.even, setup)
            print("Milliseconds an image, on one core:", report["milliseconds_an_image"])
        if setup.on_gpu or options.small:
            report["whole_loop"] = feeding.whole_loop(given.mixed, setup)
            print("The trainer with its loader:", report["whole_loop"])
    if options.out:
        options.out.write_text(json.dumps(report, indent=2) + "\n")
    if set(report.get("checks", {}).values()) - {"passed"}:
        raise SystemExit("Error: a check has failed, as told above.")


if __name__ == "__main__":
    main()
