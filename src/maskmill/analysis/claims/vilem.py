"""The ViLEM supplement's claims V1 to V7, as tests. R@S is the sum of six recalls."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from maskmill.analysis import vilem
from maskmill.analysis.claims.judging import OURS, PUBLISHED, Claim, judge
from maskmill.analysis.claims.verdicts import (
    Part,
    Parts,
    Test,
    at_most,
    near,
    positive,
)
from maskmill.analysis.measures import is_headline
from maskmill.analysis.statistics.estimates import ONE_RUN, Estimate, combine, mean_of
from maskmill.analysis.statistics.replicates import Config, Measure, SeedScores

MUCH_FASTER = 10
# In percent. The supplement counts "0.3M" synonyms, whose rounding alone allows this much.
SYNONYM_RATE, SYNONYM_TOLERANCE = 4.3, 0.7


@dataclass(frozen=True)
class _Evidence:
    cells: SeedScores
    rate: float
    margin: float  # on R@S
    speed_ups: Mapping[str, float]  # of the dual encoder, by the method that it is held against
    leads: Mapping[str, Estimate]  # in R@S, of those methods
    synonyms: Estimate | None

    def measures(self, metric: str = "r_sum") -> list[Measure]:
        """Retrieval of images, and after finetuning where there is any."""
        known = self.cells.runs
        found = [m for m in known if m[2] == metric and (*m[:2], "video_r1") not in known]
        return [m for m in found if is_headline(m[0], "")] or found

    def gap(self, measure: Measure, one: Config, other: Config) -> Estimate | None:
        return self.cells.contrast(measure, {one: 1, other: -1})


def _v1(evidence: _Evidence) -> Parts:
    ratios = evidence.speed_ups.items()
    return Parts(
        [[Test(name, ratio, ratio >= MUCH_FASTER, n=1, noise=ONE_RUN)] for name, ratio in ratios]
    )


def _v2(evidence: _Evidence) -> Parts:
    return Parts([[at_most(name, lead, evidence.margin)] for name, lead in evidence.leads.items()])


def _v3(evidence: _Evidence) -> Parts:
    parts: list[Part] = []
    for measure in evidence.measures():
        configs = sorted(c for c in evidence.cells.runs[measure] if c[0] == "vilem")
        for low, high in itertools.pairwise(configs):
            parts.append(
                [
                    positive(
                        f"{measure[0]}, {low[1]:g} to {high[1]:g}", evidence.gap(measure, low, high)
                    )
                ]
            )
    return Parts(parts)


def _switch(evidence: _Evidence, arm: str) -> list[tuple[str, Estimate | None]]:
    usual, other = ("vilem", evidence.rate), (arm, evidence.rate)
    return [(measure[0], evidence.gap(measure, usual, other)) for measure in evidence.measures()]


def _v4(evidence: _Evidence) -> Parts:
    return Parts([[positive(*gap)] for gap in _switch(evidence, "vilem_no_function_words")])


def _v5(evidence: _Evidence) -> Parts:
    gaps = _switch(evidence, "vilem_no_synonyms")
    return Parts([[near(task, gap, evidence.margin)] for task, gap in gaps])


def _v6(evidence: _Evidence) -> Parts:
    return Parts([[near("synonyms (%)", evidence.synonyms, SYNONYM_TOLERANCE, SYNONYM_RATE)]])


def _v7(evidence: _Evidence) -> Parts:
    arms = ("vilem", evidence.rate), (vilem.BASELINE, 0.0)
    parts = [[positive(m[0], evidence.gap(m, *arms))] for m in evidence.measures("text_score")]
    why_not = "It needs both models' scores on a task like Winoground. Examples cannot test it."
    return Parts(parts, why_not=why_not)


CLAIMS = (
    Claim(
        "V1",
        f"The dual encoder is much faster than joint ones: {MUCH_FASTER} times or more.",
        _v1,
        (OURS, PUBLISHED),
    ),
    Claim(
        "V2", "Its recall is comparable: R@S is at most {margin:g} points under theirs.", _v2, ()
    ),
    Claim("V3", "R@S falls with each rise in the editing probability.", _v3),
    Claim("V4", "Never editing prepositions and articles lowers R@S.", _v4, ()),
    Claim("V5", "Excluding synonyms changes R@S by at most {margin:g} points.", _v5, ()),
    Claim(
        "V6", f"{SYNONYM_RATE}% of the edits are synonyms, within {SYNONYM_TOLERANCE} points.", _v6
    ),
    Claim(
        "V7",
        "ViLEM reads details better than its baseline: its text score on swapped words is higher.",
        _v7,
        (),
    ),
)


def _judge(evidence: _Evidence, whose: str) -> pd.DataFrame:
    """Ours are analogues, as parts of the model are our own."""
    return judge(CLAIMS, evidence, whose, margin=evidence.margin).assign(analogue=whose == OURS)


def published_vilem_claims(margin: float = 0.5) -> pd.DataFrame:
    """`margin` is per recall, so R@S gets six times it."""
    methods = vilem.published(2).set_index("method")
    seconds, sums = methods["time_s"].to_dict(), methods["r_sum"].to_dict()
    joint = [vilem.METHODS[name] for name in ("all_pairs", "rerank")]
    evidence = _Evidence(
        SeedScores(vilem.published_scores()),
        vilem.USUAL_RATE,
        6 * margin,
        {name: seconds[name] / seconds["vilem"] for name in joint},
        {name: mean_of([sums[name] - sums["vilem"]]) for name in joint},
        mean_of([100 * 0.3 / 7.16]),
    )
    return _judge(evidence, PUBLISHED)


def _synonym_rate(results: vilem.VilemResults) -> Estimate | None:
    runs = results.trained().query("strategy == 'vilem' and edits > 0")
    if not (edits := int(runs["edits"].sum())):
        return None
    share = runs["synonyms"].sum() / edits
    return Estimate(
        100 * share, 100 * math.sqrt(share * (1 - share) / edits), edits - 1, edits, "edits"
    )


def judge_vilem_claims(results: vilem.VilemResults, margin: float = 0.5) -> pd.DataFrame:
    cells, speed_ups, leads = SeedScores(results.dual), {}, {}
    for (task, split, strategy, rate), runs in results.methods().groupby(
        ["task", "split", "strategy", "rate"], dropna=False
    ):
        by_method = dict(list(runs.groupby("method")))
        # The dual encoder's other seeds give its noise, where the grid has them.
        same = results.dual[results.dual["run"] == runs["shortlister"].iloc[0]]
        dual: Estimate | None = mean_of(by_method["dual"]["r_sum"].iloc[:1])
        for first in same.head(1).to_dict("records"):
            dual = cells.contrast(
                (first["task"], str(split), "r_sum"), {(first["strategy"], first["rate"]): 1}
            )
        for method in ("all_pairs", "rerank") if dual else ():
            name, joint = f"{task}, {strategy} {rate:g}, {method}", by_method[method]
            speed_ups[name] = joint["seconds"].median() / by_method["dual"]["seconds"].median()
            leads[name] = combine([(1, mean_of(joint["r_sum"])), (-1, dual)])  # type: ignore[list-item]
    evidence = _Evidence(cells, results.rate, 6 * margin, speed_ups, leads, _synonym_rate(results))
    return _judge(evidence, OURS)
