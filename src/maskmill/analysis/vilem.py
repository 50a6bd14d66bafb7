"""A ViLEM study's results, laid out as the supplement's tables are, and beside them."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from maskmill.analysis import paper
from maskmill.analysis.arms import is_vilem
from maskmill.analysis.plots.style import metric_label, strategy_label
from maskmill.analysis.scores import facts_of, load_scores, study_of
from maskmill.analysis.statistics.summaries import cell_means

CREDIT = "Published in the ViLEM supplement (Chen et al., 2023); not measured by maskmill."
RECALLS = [f"{side}_r{k}" for side in ("text", "image") for k in (1, 5, 10)]
USUAL_RATE = 0.15
BASELINE = "vilem_baseline"
# Our arms, and the rows of the supplement's Table 4.
SELECTIONS = {
    "vilem_no_function_words": "no_prepositions_articles",
    "vilem_no_synonyms": "no_synonyms",
    "vilem": "vilem",
}
# Our ways of scoring, and the rows of its Table 2 that they stand for.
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
    (path,) = paper.FOLDER.glob(f"vilem_table{table}_*.csv")
    return pd.read_csv(path)


def published_scores() -> pd.DataFrame:
    """Tables 3 and 4 in the columns of scores.csv. Each value is of one run."""
    arms = {row: arm for arm, row in SELECTIONS.items() if arm != "vilem"}
    others = published(4).assign(strategy=lambda t: t["variant"].map(arms), rate=USUAL_RATE)
    rates = published(3).rename(columns={"edit_probability": "rate"}).assign(strategy="vilem")
    wide = pd.concat([rates, others.dropna(subset="strategy")])
    rows = wide.melt(["strategy", "rate"], [*RECALLS, "r_sum"], "metric", "value")
    return rows.assign(task="unstated", split=paper.SPLIT, pretrain_seed=0, finetune_seed=0)


def picture(encoded: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(encoded)))


def _cell(mean: float, se: float) -> str:
    return f"{mean:.1f}" + f" ± {se:.1f}" * bool(se >= 0)


def recall_table(scores: pd.DataFrame, labels: Mapping[tuple[str, float], str]) -> pd.DataFrame:
    """A row per task, split and labelled (strategy, rate) that was run. Each says its source."""
    rows = []
    for (task, split), means in cell_means(scores).groupby(["task", "split"], sort=False):
        source = "published" if split == paper.SPLIT else f"ours: {task} ({split})"
        for (strategy, rate), label in labels.items():
            own = means[(means["strategy"] == strategy) & (means["rate"] == rate)]
            cells = {
                metric_label(metric): _cell(mean, se)
                for metric, mean, se in own[["metric", "mean", "se"]].to_numpy()
                if metric in (*RECALLS, "r_sum")
            }
            rows += [{"source": source, "arm": label, **cells, "n": own["n"].min()}] * bool(cells)
    return pd.DataFrame(
        rows, columns=["source", "arm", *map(metric_label, [*RECALLS, "r_sum"]), "n"]
    )


class VilemResults:
    """A scores.csv with the study.json and facts.json beside it. What is absent is empty."""

    def __init__(self, scores_path: str | Path) -> None:
        self.scores, self.study = load_scores(scores_path), study_of(scores_path)
        self._facts = facts_of(scores_path)
        self._entries = [r for r in self.study.get("runs", ()) if not r["control"]]
        scores = self.scores
        self.dual = scores[is_vilem(scores)]
        self.retrieval = self.dual[
            self.dual["task"].isin(scores.query("metric == 'image_r1'")["task"])
        ]
        self.rates: list[float] = sorted(set(scores.query("strategy == 'vilem'")["rate"]))
        self.rate = USUAL_RATE if USUAL_RATE in self.rates else min(self.rates, default=USUAL_RATE)

    def corpora(self) -> pd.DataFrame:
        """Table 1: what was pretrained on, beside the published corpora."""
        names = self.study.get("sources", {})
        ours = [(names.get(store, store), n) for store, n in self._facts.get("corpora", {}).items()]
        theirs = published(1).replace({"vg": "visual_genome"})
        rows = [
            *(("ours", name, f"{n['images']:,}", f"{n['texts']:,}") for name, n in ours),
            *(
                ("published", *row)
                for row in theirs[["dataset", "images_printed", "texts_printed"]].to_numpy()
            ),
        ]
        return pd.DataFrame(rows, columns=["source", "data set", "images", "texts"])

    def methods(self) -> pd.DataFrame:
        """Per run with `rerank.compare` and way of scoring: recalls, seconds and joint passes."""
        known = self._facts.get("methods", {})
        rows = [entry | row for entry in self._entries for row in known.get(entry["run"], ())]
        keys = ["run", "strategy", "rate", "task", "split", "method", "k", "shortlister", "device"]
        keys += ["images", "captions", "seconds", "extrapolated", "joint_passes", *RECALLS]
        table = pd.DataFrame(rows, columns=keys)
        return table.assign(r_sum=table[RECALLS].sum(axis=1))

    def trained(self) -> pd.DataFrame:
        """Per ViLEM pretraining run: its `edits`, how many were `synonyms`, and its `curves`."""
        known = self._facts.get("dual", {})
        entries = {e["pretrain_run"]: e for e in self._entries if e["pretrain_run"] in known}
        rows = [entry | known[name] | {"run": name} for name, entry in entries.items()]
        keys = ["strategy", "rate", "pretrain_seed", "run", "realised_rate", "edits", "synonyms"]
        return pd.DataFrame(rows, columns=[*keys, "curves"])

    def editor(self) -> dict[str, Any]:
        """The frozen BERT's `name`, its `seconds`, and their `share` of its time and that of the
        training that used its candidates. Empty if no run did."""
        editing = self._facts.get("editing", {})
        if not (caches := list(editing.get("caches", {}).values())):
            return {}
        seconds = sum(cache["seconds"] for cache in caches)
        share = seconds / (seconds + editing["training_seconds"])
        return {"name": caches[0]["editor"], "seconds": seconds, "share": share}

    def examples(self, kind: str) -> dict[str, dict[str, Any]]:
        """By task and strategy, its run's `run`, `rate` and examples (`shown`): of "edits",
        "contrasts" or "retrieval". The run is that strategy's first at its lowest rate."""
        known, found = self._facts.get("examples", {}), dict[str, dict[str, Any]]()
        for entry in self._entries:
            run = entry["pretrain_run" if kind == "edits" else "run"]
            if shown := known.get(run, {}).get(kind):
                given = {"run": run, "rate": entry["rate"], "shown": shown}
                found.setdefault(entry["task"], {}).setdefault(entry["strategy"], given)
        return found

    def bridge(self) -> pd.DataFrame:
        """The R@1 rows of the tasks on which both models were run, or else of ViLEM's."""
        scores = self.scores[self.scores["metric"].isin(["image_r1", "text_r1"])].dropna(
            subset="rate"
        )
        scores = scores[scores["task"].isin(self.retrieval["task"])]
        joint = scores[~is_vilem(scores)]
        swept = joint.groupby("task")["rate"].nunique().loc[lambda counts: counts > 1].index
        scores = scores[scores["task"].isin(swept)] if len(swept) else scores
        return scores[~is_vilem(scores) | scores["strategy"].isin(["vilem", BASELINE])]


def method_table(methods: pd.DataFrame) -> pd.DataFrame:
    """Table 2: our `methods`, averaged over runs, and then the published rows."""

    def row(source: str, method: str, runs: pd.DataFrame, dual_seconds: float) -> dict[str, Any]:
        seconds, scaled = (
            runs["seconds"].median(),
            "extrapolated" in runs and runs["extrapolated"].any(),
        )
        shown = {"source": source, "method": _METHOD_LABELS[method].format(k=runs.iloc[0].get("k"))}
        shown |= {metric_label(m): f"{runs[m].mean():.1f}" for m in (*RECALLS, "r_sum")}
        shown["seconds"] = f"{seconds:,.{2 * (seconds < 100)}f}" + " (scaled up)" * bool(scaled)
        return shown | {"times the dual": f"{seconds / dual_seconds:,.1f}", "n": len(runs)}

    theirs = published(2).rename(columns={"time_s": "seconds"})
    blocks = [
        (f"ours: {task} ({split}), {strategy_label(str(strategy))} {rate:g}", list(METHODS), runs)
        for (task, split, strategy, rate), runs in methods.groupby(
            ["task", "split", "strategy", "rate"], dropna=False
        )
    ]
    return pd.DataFrame(
        row(
            source,
            name,
            runs[runs["method"] == name],
            runs[runs["method"] == names[-1]]["seconds"].median(),
        )
        for source, names, runs in (*blocks, ("published: COCO 5K", list(METHODS.values()), theirs))
        for name in names
    )
