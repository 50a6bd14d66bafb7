"""A ViLEM study's results in the layout of the supplement's tables, beside the published rows."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from maskmill.analysis import paper
from maskmill.analysis.measures import is_vilem
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.plots.style import metric_label, strategy_label
from maskmill.analysis.scores import facts_of, study_of
from maskmill.analysis.statistics.summaries import cell_means
from maskmill.study.arm_kinds import BASELINE

CREDIT = "Published in the ViLEM supplement (Chen et al., 2023); not measured by maskmill."
RECALLS = [f"{side}_r{k}" for side in ("text", "image") for k in (1, 5, 10)]
USUAL_RATE = 0.15
# Maps each of our arms to its row in the supplement's Table 4.
SELECTIONS = {
    "vilem_no_function_words": "no_prepositions_articles",
    "vilem_no_synonyms": "no_synonyms",
    "vilem": "vilem",
}
# Maps each of our scoring methods to the row of Table 2 that it stands in for.
METHODS = {"all_pairs": "vinvl_base", "rerank": "albef", "dual": "vilem"}
_METHOD_LABELS = {
    "vinvl_base": "VinVL-base",
    "albef": "ALBEF",
    "vilem": "ViLEM",
    "all_pairs": "ViLT on all pairs, a stand-in for VinVL",
    "rerank": "ViLT on the best {k}, a stand-in for ALBEF",
    "dual": "Dual encoder",
}


def published(table: int) -> pd.DataFrame:
    """Return one of the supplement's Tables 1 to 4."""
    (path,) = paper.FOLDER.glob(f"vilem_table{table}_*.csv")
    return pd.read_csv(path)


def published_scores() -> pd.DataFrame:
    """Return Tables 3 and 4 in the columns of scores.csv. Each value counts as one run."""
    arms = {row: arm for arm, row in SELECTIONS.items() if arm != "vilem"}
    table4 = published(4)
    others = table4.assign(strategy=table4["variant"].map(arms), rate=USUAL_RATE)
    rates = published(3).rename(columns={"edit_probability": "rate"}).assign(strategy="vilem")
    wide = pd.concat([rates, others.dropna(subset="strategy")])
    rows = wide.melt(["strategy", "rate"], [*RECALLS, "r_sum"], "metric", "value")
    return rows.assign(task="unstated", split=paper.SPLIT, pretrain_seed=0, finetune_seed=0)


def picture(encoded: str) -> Image.Image:
    """Decode an image that facts.json holds as base64."""
    return Image.open(io.BytesIO(base64.b64decode(encoded)))


def _format_mean(mean: float, se: float) -> str:
    return f"{mean:.1f}" if pd.isna(se) else f"{mean:.1f} ± {se:.1f}"


def recall_table(scores: pd.DataFrame, labels: Mapping[tuple[str, float], str]) -> pd.DataFrame:
    """Return a row of recalls for each task, split and arm that was run, with its source.

    labels: maps each (strategy, rate) that is to be shown to the name of its row.
    """
    metrics = [*RECALLS, "r_sum"]
    rows = []
    for (task, split), means in cell_means(scores).groupby(["task", "split"], sort=False):
        source = "published" if split == paper.SPLIT else f"ours: {task} ({split})"
        for (strategy, rate), label in labels.items():
            of_arm = means[(means["strategy"] == strategy) & (means["rate"] == rate)]
            cells = {
                metric_label(metric): _format_mean(mean, se)
                for metric, mean, se in of_arm[["metric", "mean", "se"]].to_numpy()
                if metric in metrics
            }
            if cells:
                rows.append({"source": source, "arm": label, **cells, "n": of_arm["n"].min()})
    return pd.DataFrame(rows, columns=["source", "arm", *map(metric_label, metrics), "n"])


class VilemResults:
    """A ViLEM study's scores.csv, with the study.json and facts.json beside it.

    If one of those two files is absent, the tables that need it are empty.

    dual: the scores of ViLEM's arms, which are dual encoders.
    retrieval: the rows of `dual` on image retrieval tasks.
    rates: the editing probabilities that were run. `rate` is the one at which arms are compared.
    """

    def __init__(self, scores_path: str | Path) -> None:
        scores = StudyOutcomes(scores_path).scores_with_images()
        self.scores = scores
        self.study = study_of(scores_path)
        self._facts = facts_of(scores_path)
        self._entries = [entry for entry in self.study.get("runs", ()) if not entry["control"]]
        self.dual = scores[is_vilem(scores)]
        retrieval_tasks = scores.query("metric == 'image_r1'")["task"]
        self.retrieval = self.dual[self.dual["task"].isin(retrieval_tasks)]
        self.rates: list[float] = sorted(set(scores.query("strategy == 'vilem'")["rate"]))
        self.rate = USUAL_RATE if USUAL_RATE in self.rates else min(self.rates, default=USUAL_RATE)

    def corpora(self) -> pd.DataFrame:
        """Return Table 1: the sizes of our pretraining corpora, and the published ones."""
        sources = self.study.get("sources", {})
        rows = []
        for store, counts in self._facts.get("corpora", {}).items():
            name = sources.get(store, store)
            rows.append(("ours", name, f"{counts['images']:,}", f"{counts['texts']:,}"))
        for row in published(1).replace({"vg": "visual_genome"}).to_dict("records"):
            rows.append(("published", row["dataset"], row["images_printed"], row["texts_printed"]))
        return pd.DataFrame(rows, columns=["source", "data set", "images", "texts"])

    def methods(self) -> pd.DataFrame:
        """Return the recalls, seconds and joint passes of each run's scoring methods.

        Only the runs with `rerank.compare` have rows.
        """
        facts_by_run = self._facts.get("methods", {})
        rows = [
            entry | row for entry in self._entries for row in facts_by_run.get(entry["run"], ())
        ]
        keys = ["run", "strategy", "rate", "task", "split", "method", "k", "shortlister", "device"]
        keys += ["images", "captions", "seconds", "extrapolated", "joint_passes", *RECALLS]
        table = pd.DataFrame(rows, columns=keys)
        return table.assign(r_sum=table[RECALLS].sum(axis=1))

    def trained(self) -> pd.DataFrame:
        """Return each ViLEM pretraining run's counts of `edits` and `synonyms`."""
        facts_by_run = self._facts.get("dual", {})
        entries = {
            entry["pretrain_run"]: entry
            for entry in self._entries
            if entry["pretrain_run"] in facts_by_run
        }
        rows = [entry | facts_by_run[name] | {"run": name} for name, entry in entries.items()]
        keys = ["strategy", "rate", "pretrain_seed", "run", "realised_rate", "edits", "synonyms"]
        return pd.DataFrame(rows, columns=keys)

    def editor(self) -> dict[str, Any]:
        """Return the frozen BERT's `name` and `seconds`, or an empty dict if no run used it.

        `share` is BERT's part of the total time of BERT and the training that used its candidates.
        """
        editing = self._facts.get("editing", {})
        caches = list(editing.get("caches", {}).values())
        if not caches:
            return {}
        seconds = sum(cache["seconds"] for cache in caches)
        share = seconds / (seconds + editing["training_seconds"])
        return {"name": caches[0]["editor"], "seconds": seconds, "share": share}

    def examples(self, kind: str) -> dict[str, dict[str, Any]]:
        """Return the recorded examples of one `kind`: "edits", "contrasts" or "retrieval".

        The result maps task and strategy to a dict of `run`, `rate` and the examples (`shown`).
        The run is the strategy's first at its lowest rate.
        """
        facts_by_run = self._facts.get("examples", {})
        examples: dict[str, dict[str, Any]] = {}
        for entry in self._entries:
            run = entry["pretrain_run" if kind == "edits" else "run"]
            if shown := facts_by_run.get(run, {}).get(kind):
                example = {"run": run, "rate": entry["rate"], "shown": shown}
                examples.setdefault(entry["task"], {}).setdefault(entry["strategy"], example)
        return examples

    def bridge(self) -> pd.DataFrame:
        """Return the R@1 rows of the tasks on which both ViLT and ViLEM ran at several rates."""
        scores = self.scores[self.scores["metric"].isin(["image_r1", "text_r1"])]
        scores = scores[~is_vilem(scores) | scores["strategy"].isin(["vilem", BASELINE])]
        scores = scores.dropna(subset="rate")
        rates = scores[scores["rate"] > 0].groupby(["task", is_vilem(scores)])["rate"].nunique()
        swept = (rates > 1).groupby("task").sum()
        return scores[scores["task"].isin(swept.index[swept == 2])]


def _method_rows(source: str, methods: list[str], runs: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a row of Table 2 for each of the `methods`. The last one is the dual encoder."""
    dual_seconds = runs[runs["method"] == methods[-1]]["seconds"].median()
    rows = []
    for method in methods:
        of_method = runs[runs["method"] == method]
        label = _METHOD_LABELS[method].format(k=of_method.iloc[0].get("k"))
        row: dict[str, Any] = {"source": source, "method": label}
        for metric in (*RECALLS, "r_sum"):
            row[metric_label(metric)] = f"{of_method[metric].mean():.1f}"
        seconds = of_method["seconds"].median()
        row["seconds"] = f"{seconds:,.2f}" if seconds < 100 else f"{seconds:,.0f}"
        if "extrapolated" in of_method and of_method["extrapolated"].any():
            row["seconds"] += " (scaled up)"
        row["times the dual"] = f"{seconds / dual_seconds:,.1f}"
        row["n"] = len(of_method)
        rows.append(row)
    return rows


def method_table(methods: pd.DataFrame) -> pd.DataFrame:
    """Return Table 2: the rows of `VilemResults.methods` averaged over runs, then the published."""
    rows = []
    by_config = methods.groupby(["task", "split", "strategy", "rate"], dropna=False)
    for (task, split, strategy, rate), runs in by_config:
        source = f"ours: {task} ({split}), {strategy_label(str(strategy))} {rate:g}"
        rows += _method_rows(source, list(METHODS), runs)
    published_runs = published(2).rename(columns={"time_s": "seconds"})
    rows += _method_rows("published: COCO 5K", list(METHODS.values()), published_runs)
    return pd.DataFrame(rows)
