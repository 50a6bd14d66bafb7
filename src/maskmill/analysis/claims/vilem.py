"""The ViLEM supplement's claims V1 to V7, as statistical tests. R@S is the sum of six recalls."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from maskmill.analysis import vilem
from maskmill.analysis.claims.judging import OURS, PUBLISHED, Claim, judge
from maskmill.analysis.claims.verdicts import Part, Parts, Test, at_most, near, positive
from maskmill.analysis.measures import is_final_finetuned
from maskmill.analysis.statistics.estimates import ONE_RUN, Estimate, combine, mean_of
from maskmill.analysis.statistics.replicates import Config, Measure, SeedScores

MUCH_FASTER = 10  # times
SYNONYM_RATE = 4.3  # percent
# In points. The supplement counts "0.3M" synonyms, and that rounding alone allows this much.
SYNONYM_TOLERANCE = 0.7
_JOINT_METHODS = ("all_pairs", "rerank")


@dataclass(frozen=True)
class _Evidence:
    """The numbers on which the claims are tested: from a study's runs, or from the supplement."""

    cells: SeedScores
    rate: float  # the editing probability at which arms are compared
    margin: float  # in points of R@S
    speed_ups: Mapping[str, float]  # by joint method: its time divided by the dual encoder's
    leads: Mapping[str, Estimate]  # by joint method: its R@S minus the dual encoder's
    synonyms: Estimate | None  # the percentage of edits that are synonyms

    def measures(self, metric: str = "r_sum") -> list[Measure]:
        """Return the measures with this metric, without video. Prefer those after finetuning."""
        runs = self.cells.runs
        measures = [
            (task, split, name)
            for task, split, name in runs
            if name == metric and (task, split, "video_r1") not in runs
        ]
        return [measure for measure in measures if is_final_finetuned(measure[0])] or measures

    def difference(self, measure: Measure, one: Config, other: Config) -> Estimate | None:
        return self.cells.contrast(measure, {one: 1, other: -1})

    def vilem_minus(
        self, other: Config, metric: str = "r_sum"
    ) -> list[tuple[str, Estimate | None]]:
        """Return (task, ViLEM's score minus the score of `other`) for each measure."""
        return [
            (measure[0], self.difference(measure, ("vilem", self.rate), other))
            for measure in self.measures(metric)
        ]


def _dual_is_faster(evidence: _Evidence) -> Parts:
    parts = [
        [Test(method, speed_up, speed_up >= MUCH_FASTER, n=1, noise=ONE_RUN)]
        for method, speed_up in evidence.speed_ups.items()
    ]
    return Parts(parts)


def _recall_is_comparable(evidence: _Evidence) -> Parts:
    return Parts([[at_most(name, lead, evidence.margin)] for name, lead in evidence.leads.items()])


def _more_edits_hurt(evidence: _Evidence) -> Parts:
    parts: list[Part] = []
    for measure in evidence.measures():
        task, _, _ = measure
        rates = sorted(rate for arm, rate in evidence.cells.runs[measure] if arm == "vilem")
        for low, high in itertools.pairwise(rates):
            fall = evidence.difference(measure, ("vilem", low), ("vilem", high))
            parts.append([positive(f"{task}, {low:g} to {high:g}", fall)])
    return Parts(parts)


def _function_words_matter(evidence: _Evidence) -> Parts:
    differences = evidence.vilem_minus(("vilem_no_function_words", evidence.rate))
    return Parts([[positive(task, difference)] for task, difference in differences])


def _synonyms_do_not_matter(evidence: _Evidence) -> Parts:
    differences = evidence.vilem_minus(("vilem_no_synonyms", evidence.rate))
    return Parts([[near(task, difference, evidence.margin)] for task, difference in differences])


def _synonyms_are_rare(evidence: _Evidence) -> Parts:
    return Parts([[near("synonyms (%)", evidence.synonyms, SYNONYM_TOLERANCE, SYNONYM_RATE)]])


def _vilem_reads_word_order(evidence: _Evidence) -> Parts:
    differences = evidence.vilem_minus((vilem.BASELINE, 0.0), "text_score")
    parts = [[positive(task, difference)] for task, difference in differences]
    why_not = "It needs both models' scores on a task like Winoground. Examples cannot test it."
    return Parts(parts, why_not=why_not)


CLAIMS = (
    Claim(
        "V1",
        f"The dual encoder is much faster than joint ones: {MUCH_FASTER} times or more.",
        _dual_is_faster,
        judged_on_means=(OURS, PUBLISHED),
    ),
    Claim(
        "V2",
        "Its recall is comparable: R@S is at most {margin:g} points under theirs.",
        _recall_is_comparable,
        judged_on_means=(),
    ),
    Claim("V3", "R@S falls with each rise in the editing probability.", _more_edits_hurt),
    Claim(
        "V4",
        "Never editing prepositions and articles lowers R@S.",
        _function_words_matter,
        judged_on_means=(),
    ),
    Claim(
        "V5",
        "Excluding synonyms changes R@S by at most {margin:g} points.",
        _synonyms_do_not_matter,
        judged_on_means=(),
    ),
    Claim(
        "V6",
        f"{SYNONYM_RATE}% of the edits are synonyms, within {SYNONYM_TOLERANCE} points.",
        _synonyms_are_rare,
    ),
    Claim(
        "V7",
        "ViLEM reads details better than its baseline: its text score on swapped words is higher.",
        _vilem_reads_word_order,
        judged_on_means=(),
    ),
)


def _judge(evidence: _Evidence, source: str) -> pd.DataFrame:
    # Verdicts on our runs are analogues, because the supplement leaves parts of the model open.
    return judge(CLAIMS, evidence, source, margin=evidence.margin).assign(analogue=source == OURS)


def published_vilem_claims(margin: float = 0.5) -> pd.DataFrame:
    """Judge the claims on the supplement's own tables, and return a row for each.

    `margin` is in points per recall, so the margin on R@S is six times as large.
    """
    methods = vilem.published(2).set_index("method")
    seconds = methods["time_s"].to_dict()
    r_sums = methods["r_sum"].to_dict()
    joint = [vilem.METHODS[name] for name in _JOINT_METHODS]
    evidence = _Evidence(
        cells=SeedScores(vilem.published_scores()),
        rate=vilem.USUAL_RATE,
        margin=6 * margin,
        speed_ups={name: seconds[name] / seconds["vilem"] for name in joint},
        leads={name: mean_of([r_sums[name] - r_sums["vilem"]]) for name in joint},
        synonyms=mean_of([100 * 0.3 / 7.16]),  # 0.3M synonyms in 7.16M edits
    )
    return _judge(evidence, PUBLISHED)


def _synonym_rate(results: vilem.VilemResults) -> Estimate | None:
    """Return the percentage of ViLEM's edits that were synonyms, with its binomial error."""
    runs = results.trained().query("strategy == 'vilem' and edits > 0")
    edits = int(runs["edits"].sum())
    if not edits:
        return None
    share = runs["synonyms"].sum() / edits
    se = math.sqrt(share * (1 - share) / edits)
    return Estimate(100 * share, 100 * se, df=edits - 1, n=edits, noise="edits")


def _dual_r_sum(
    results: vilem.VilemResults, cells: SeedScores, runs: pd.DataFrame, split: str
) -> Estimate | None:
    """Return the R@S of the dual encoder that was timed in `runs`.

    If the dual encoder is in the study's grid, its other seeds give the standard error.
    """
    in_grid = results.dual[results.dual["run"] == runs["shortlister"].iloc[0]]
    if in_grid.empty:
        return mean_of(runs[runs["method"] == "dual"]["r_sum"].iloc[:1])
    first = in_grid.iloc[0]
    return cells.contrast((first["task"], split, "r_sum"), {(first["strategy"], first["rate"]): 1})


def judge_vilem_claims(results: vilem.VilemResults, margin: float = 0.5) -> pd.DataFrame:
    """Judge the claims on a study's runs, and return a row for each.

    `margin` is in points per recall, so the margin on R@S is six times as large.
    """
    cells = SeedScores(results.dual)
    speed_ups = {}
    leads = {}
    timed = results.methods().groupby(["task", "split", "strategy", "rate"], dropna=False)
    for (task, split, strategy, rate), runs in timed:
        dual = _dual_r_sum(results, cells, runs, str(split))
        if not dual:
            continue
        by_method = dict(list(runs.groupby("method")))
        for method in _JOINT_METHODS:
            name = f"{task}, {strategy} {rate:g}, {method}"
            joint = by_method[method]
            speed_ups[name] = joint["seconds"].median() / by_method["dual"]["seconds"].median()
            leads[name] = combine([(1, mean_of(joint["r_sum"])), (-1, dual)])
    evidence = _Evidence(cells, results.rate, 6 * margin, speed_ups, leads, _synonym_rate(results))
    return _judge(evidence, OURS)
