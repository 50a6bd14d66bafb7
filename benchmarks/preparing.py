"""Time and peak memory of each data step, as the workflow runs them, on a generated corpus.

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

from maskmill.data.fetch.hub import fetch
from maskmill.data.text.tokenizer import TOKENIZER_FILE
from maskmill.planning.config import WorkflowConfig
from maskmill.planning.paths import Paths
from maskmill.planning.plan import Plan
from maskmill.planning.recipes import PretrainRecipe
from maskmill.runs.starting import write_specs
from maskmill.settings import TextSettings
from maskmill.study.schema import LoadedStudy

HERE = Path(__file__).parent
MASKMILL = ("-m", "maskmill")
_PEER_CAPTIONS = 200_000


def measure(name: str, *commands: tuple[Any, ...]) -> dict[str, Any]:
    """Run the commands side by side. The memory is that of the largest process, by the kernel's
    count of resident pages, mapped files included."""
    started, peak, busy = time.monotonic(), 0, 0.0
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
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        busy += usage.ru_utime + usage.ru_stime
    seconds = time.monotonic() - started
    print(f"{name:<22}{seconds:8.0f} s{busy:8.0f} s of CPU{peak / 1e9:7.2f} GB", flush=True)
    return {"name": name, "seconds": seconds, "cpu_seconds": busy, "peak_gb": peak / 1e9}


def plan_in(folder: Path, tagger: str) -> Plan:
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


def against_a_naive_count(folder: Path) -> dict[str, Any]:
    """On the corpus's start: our table against Python's Counter, which must agree with it."""
    from maskmill.data.text.build_pmi import build_file_table
    from maskmill.data.text.pmi_files import read_table
    from maskmill.data.text.tokenizer import TextTokenizer
    from maskmill.settings import PmiSettings

    with (folder / "captions.csv").open() as file:
        texts = [
            line.partition(",")[2] for _, line in zip(range(_PEER_CAPTIONS), file, strict=False)
        ]
    (folder / "start.txt").write_text("".join(texts))
    started = time.monotonic()
    build_file_table(folder / "start.txt", folder / "start.arrow", PmiSettings())
    halfway, counts = time.monotonic(), Counter[str]()
    for words in map(TextTokenizer.from_pieces(()).words, texts):
        counts.update(
            " ".join(words[i : i + k]) for k in range(2, 6) for i in range(len(words) - k + 1)
        )
    ratio = (time.monotonic() - halfway) / (halfway - started)
    table = read_table(folder / "start.arrow")
    ours = {
        g: n for k, v in table.ngrams.items() for g, n in zip(table.spell(k), v.counts, strict=True)
    }
    if ours != {ngram: n for ngram, n in counts.items() if n >= PmiSettings.min_count}:
        sys.exit("The PMI table differs from the naive count.")
    print(f"{len(ours):,} n-grams equal a naive count's, {ratio:.1f} times as fast.")
    return {"name": "pmi_against_counter", "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument(
        "--tagger",
        choices=(TextSettings.tagger, "scenes"),
        default=TextSettings.tagger,
        help="scenes is a look-up table: it leaves spaCy's hours out of a large run",
    )
    parser.add_argument("--out", type=Path, help="also write the rows as JSON")
    given = parser.parse_args()
    folder = given.folder.absolute() / f"scale-{given.scale:g}"
    if not (folder / "captions.csv").exists():
        sizes = (round(given.scale * 1_000_000), round(given.scale * 20_000))
        measure("(generating)", (HERE / "corpus.py", folder, *sizes))
    shutil.rmtree(folder / "results", ignore_errors=True)
    plan = plan_in(folder, given.tagger)
    run = plan.runs[0]
    assert isinstance(run, PretrainRecipe) and run.screen and run.pmi
    store, screen, pmi = map(plan.paths.folder, (run.stores[0], run.screen, run.pmi))
    shares = [f"--job={n}-of-{given.jobs}" for n in range(1, given.jobs + 1)]
    rows = [
        measure("index", (*MASKMILL, "store", store, "--index-only")),
        measure(f"parts, {given.jobs} jobs", *((*MASKMILL, "store", store, job) for job in shares)),
        measure("splits", (*MASKMILL, "store", store)),
        measure("leaks", (*MASKMILL, "screen", screen)),
        measure(
            "PMI table and groups", (*MASKMILL, "pmi-groups", pmi, "--cache", plan.paths.cache)
        ),
        measure("loader, 100 steps", ("-m", "benchmarks.loader", store, screen, pmi, 100)),
        against_a_naive_count(folder),
    ]
    if given.out:
        given.out.write_text(
            json.dumps({"scale": given.scale, "tagger": given.tagger, "rows": rows})
        )


if __name__ == "__main__":
    main()
