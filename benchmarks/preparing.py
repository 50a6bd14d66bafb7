"""Measure the time and peak memory of each of the workflow's data steps on a generated corpus.

python benchmarks/preparing.py FOLDER --scale 1    1 million captions and 20,000 images

The corpus stays in FOLDER for the next run. At scale 10 it needs about 15 GB there.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from maskmill.core.settings import TextSettings
from maskmill.data.fetch.hub import fetch
from maskmill.data.text.tokenizer import TOKENIZER_FILE
from maskmill.planning.config import WorkflowConfig
from maskmill.planning.plan import Plan
from maskmill.planning.starting import write_specs
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.runs import Pretraining
from maskmill.study.schema import LoadedStudy

HERE = Path(__file__).parent
MASKMILL = ("-m", "maskmill")
_NAIVE_COUNT_CAPTIONS = 200_000


def measure(name: str, *commands: tuple[Any, ...]) -> dict[str, Any]:
    """Run Python once with each of `commands`, all at the same time. Print and return the cost.

    The peak memory is the resident size of the largest process, which includes mapped files.
    """
    started = time.monotonic()
    peak_bytes = 0
    cpu_seconds = 0.0
    running = [
        subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, cwd=HERE.parent
        )
        for command in commands
    ]
    for process in running:
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{name} failed.")
        # ru_maxrss is in bytes on macOS, and in KiB on Linux.
        peak_bytes = max(peak_bytes, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        cpu_seconds += usage.ru_utime + usage.ru_stime
    seconds = time.monotonic() - started
    peak_gb = peak_bytes / 1e9
    print(f"{name:<22}{seconds:8.0f} s{cpu_seconds:8.0f} s of CPU{peak_gb:7.2f} GB", flush=True)
    return {"name": name, "seconds": seconds, "cpu_seconds": cpu_seconds, "peak_gb": peak_gb}


def plan_in(folder: Path, tagger: str) -> Plan:
    """Plan a PMI study on the corpus in `folder`, write its specs, and fetch its tokenizer."""
    study = LoadedStudy.model_validate(
        {
            "datasets": {"big": {"path": f"{folder}/captions.csv", "images": f"{folder}/images"}},
            "text": {"tagger": tagger},
            "pretrain": {"data": ["big"]},
            "tasks": {"retrieval": {"data": "big"}},
            "grid": {"strategies": ["pmi"]},
        }
    )
    plan = Plan("big", study, WorkflowConfig(Paths.of(results=folder / "results")))
    write_specs(plan)
    fetch(study.text.tokenizer, TOKENIZER_FILE, plan.paths.models)
    return plan


def compare_with_naive_count(folder: Path) -> dict[str, Any]:
    """Time our PMI table against a plain Counter on the first captions, and check they agree."""
    from maskmill.core.settings import PmiSettings
    from maskmill.data.text.build_pmi import build_file_table
    from maskmill.data.text.pmi_files import read_table
    from maskmill.data.text.tokenizer import TextTokenizer

    with (folder / "captions.csv").open() as file:
        texts = [
            line.partition(",")[2]
            for _, line in zip(range(_NAIVE_COUNT_CAPTIONS), file, strict=False)
        ]
    (folder / "start.txt").write_text("".join(texts))
    started = time.monotonic()
    build_file_table(folder / "start.txt", folder / "start.arrow", PmiSettings())
    our_seconds = time.monotonic() - started

    started = time.monotonic()
    counts = Counter[str]()
    for words in map(TextTokenizer.from_pieces(()).words, texts):
        for length in range(2, 6):
            counts.update(" ".join(words[i : i + length]) for i in range(len(words) - length + 1))
    ratio = (time.monotonic() - started) / our_seconds

    table = read_table(folder / "start.arrow")
    ours: dict[str, int] = {}
    for length, ngrams in table.ngrams.items():
        ours.update(zip(table.spell(length), ngrams.counts, strict=True))
    if ours != {ngram: n for ngram, n in counts.items() if n >= PmiSettings.min_count}:
        sys.exit("The PMI table differs from the naive count.")
    print(f"{len(ours):,} n-grams equal a naive count's, {ratio:.1f} times as fast.")
    return {"name": "pmi_against_counter", "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the corpus and the results are kept")
    parser.add_argument("--scale", type=float, default=1, help="the captions, in millions")
    parser.add_argument("--jobs", type=int, default=2, help="the jobs that prepare the store")
    parser.add_argument(
        "--tagger",
        choices=(TextSettings.tagger, "scenes"),
        default=TextSettings.tagger,
        help="the part-of-speech tagger; scenes is a look-up table, which saves spaCy's hours",
    )
    parser.add_argument("--out", type=Path, help="also write the rows as JSON")
    args = parser.parse_args()
    folder = args.folder.absolute() / f"scale-{args.scale:g}"
    if not (folder / "captions.csv").exists():
        sizes = (round(args.scale * 1_000_000), round(args.scale * 20_000))
        measure("(generating)", (HERE / "corpus.py", folder, *sizes))
    shutil.rmtree(folder / "results", ignore_errors=True)
    plan = plan_in(folder, args.tagger)
    run = plan.runs[0]
    assert isinstance(run, Pretraining)
    assert run.screen
    assert run.pmi
    store, screen, pmi = map(plan.paths.folder, (run.stores[0], run.screen, run.pmi))
    shares = [f"--job={n}-of-{args.jobs}" for n in range(1, args.jobs + 1)]
    rows = [
        measure("index", (*MASKMILL, "store", store, "--index-only")),
        measure(f"parts, {args.jobs} jobs", *((*MASKMILL, "store", store, job) for job in shares)),
        measure("splits", (*MASKMILL, "store", store)),
        measure("leaks", (*MASKMILL, "screen", screen)),
        measure(
            "PMI table and groups", (*MASKMILL, "pmi-groups", pmi, "--cache", plan.paths.cache)
        ),
        measure("loader, 100 steps", ("-m", "benchmarks.loader", store, screen, pmi, 100)),
        compare_with_naive_count(folder),
    ]
    if args.out:
        args.out.write_text(json.dumps({"scale": args.scale, "tagger": args.tagger, "rows": rows}))


if __name__ == "__main__":
    main()
