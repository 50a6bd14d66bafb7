"""The verdicts on ViLEM's claims, for planted effects and for the published tables."""

import numpy as np
import pandas as pd
from helpers import ROOT, maskmill

from maskmill import analysis
from maskmill.analysis.report import analyse


def verdicts(tmp_path, seeds, effects):
    """Judge noisy scores with these effects, and return the first letter of each claim's verdict.

    effects: the points added to the scores of each (strategy, rate).
    """
    rng = np.random.default_rng(0)
    rows = []
    for config, effect in effects.items():
        for seed in range(seeds):
            for task, metric, base in (("coco", "r_sum", 400), ("swaps", "text_score", 40)):
                rows.append((*config, seed, 0, task, metric, base + effect + rng.normal(0, 0.1)))
    columns = ["strategy", "rate", "pretrain_seed", "finetune_seed", "task", "metric", "value"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "a.csv", index=False)
    judged = analysis.judge_vilem_claims(analysis.vilem.VilemResults(tmp_path / "a.csv"))
    return "".join(verdict[0] for verdict in judged["verdict"])


def test_planted_effects_are_found_only_with_replicates(tmp_path):
    effects = {
        ("vilem", 0.15): 0,
        ("vilem", 0.3): -2,
        ("vilem", 0.8): -5,
        ("vilem_baseline", 0): -4,
    }
    effects |= {("vilem_no_function_words", 0.15): -3, ("vilem_no_synonyms", 0.15): 1}
    assert verdicts(tmp_path, 3, effects) == "nnsssns"
    assert verdicts(tmp_path, 1, effects) == "nniiini"
    reversed_effects = {config: -4 * gain for config, gain in effects.items()}
    assert verdicts(tmp_path, 3, reversed_effects) == "nncccnc"


def test_the_published_tables_give_their_own_numbers():
    judged = analysis.published_vilem_claims().set_index("id")
    assert "".join(verdict[0] for verdict in judged["verdict"]) == "sisiisn"
    assert judged["on_means"].tolist() == ["holds", "fails", *["holds"] * 4, ""]
    for claim, numbers in (
        ("V1", "64.55 to 7241.38"),
        ("V2", "3.80 to 10.70"),
        ("V4", "0.80"),
        ("V6", "4.19"),
    ):
        assert numbers in judged.loc[claim, "numbers"]


def test_analyze_prints_the_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(analyse, "build_report", lambda notebooks, out: out / "report.html")
    outcome = maskmill("analyze", ROOT / "results/reference/vilem/scores.csv", "--out", tmp_path)
    lines = {line.split()[0]: line for line in outcome.out.splitlines()}
    assert all(lines[f"V{n}"].endswith("(analogue)") for n in range(1, 8))
    assert {"F1", "F2", "F3", *(f"M{n}" for n in range(1, 19))} <= set(lines)
    assert "whether ViLEM at 15% is better than Baseline on retrieval" in outcome.out
