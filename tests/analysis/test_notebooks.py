import itertools

import pandas as pd
import pytest
from helpers import ROOT, maskmill
from PIL import Image

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["figure1", "figure2", "table4"])
def test_a_notebook_recovers_planted_gains_from_a_grid_with_a_hole(tmp_path, name):
    planted = {"uniform": 2, "span_matched": -1, "$my_own^": 5, "pmi": None}
    rows = [
        (strategy, rate, 0, seed, "vqa", "accuracy", 50 + seed + (gain or 0) * (rate == 0.6))
        for (strategy, gain), rate, seed in itertools.product(planted.items(), (0.15, 0.6), (0, 1))
        if gain or rate == 0.15
    ]
    columns = ["strategy", "rate", "pretrain_seed", "finetune_seed", "task", "metric", "value"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "scores.csv", index=False)
    outcome = maskmill("notebook", ROOT / f"notebooks/{name}.ipynb", tmp_path)
    assert outcome.code == 0, outcome.err
    if name == "table4":
        table = pd.read_csv(tmp_path / "tables/table4.csv").set_index("strategy")
        assert table["gain"].to_dict() == {s: gain for s, gain in planted.items() if gain}
        assert set(table["se"]) == {0.7071}
    else:
        colours = {
            rgba[:3] for _, rgba in Image.open(tmp_path / f"figures/{name}.png").getcolors(10**6)
        }
        assert {(213, 94, 0), (204, 121, 167)} <= colours  # Uniform's and span's.
        assert ((86, 180, 233) in colours) == (name == "figure2")  # PMI has one rate, so no gain.
