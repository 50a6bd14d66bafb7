"""What every figure shares: its colours, its split, its marks and its caption."""

import math

import matplotlib.pyplot as plt
import pandas as pd
import planted
import pytest
from PIL import Image

from maskmill import analysis
from maskmill.analysis.plots.colours import distances
from maskmill.analysis.plots.layout import split_arms

OTHERS = ["span_matched", "no_mlm", "uniform_edited", "mine:a", "uniform+long", "uniform+short"]
VILEM = ["vilem_baseline", "vilem", "vilem+light"]
RECORD = [*planted.STRATEGIES, *OTHERS, *VILEM]


@pytest.fixture(autouse=True)
def _own_style():
    with plt.rc_context():
        yield
    plt.close("all")


def test_distances_are_those_of_cielab():
    # Black is at 0, white at L = 100, and sRGB's red at (54.3, 80.8, 69.9).
    assert distances(["#FFFFFF", "#FF0000"], ["#000000"]) == pytest.approx([100, 119.8], abs=1)


@pytest.mark.parametrize(
    ("arms", "least"),
    [
        (["uniform", "mine:a"], 100),
        (["span", "span_matched"], 50),
        (planted.STRATEGIES, 45),
        (RECORD, 30),
    ],
)
def test_no_two_arms_have_near_colours(arms, least):
    analysis.use_style(arms)
    colours = [analysis.strategy_style(arm)["color"] for arm in arms]
    assert min(distances([c], colours[:n])[0] for n, c in enumerate(colours) if n) > least


@pytest.mark.parametrize(
    "arms", [RECORD, VILEM, [f"mine:{n}" for n in range(13)], ["vilem", *OTHERS]]
)
def test_many_arms_are_split_and_none_is_lost(arms):
    parts = [
        list(rows["strategy"])
        for rows in split_arms(pd.DataFrame({"strategy": arms}), "a").values()
    ]
    assert max(map(len, parts)) <= 6
    assert {arm for part in parts for arm in part} == set(arms)
    if arms == RECORD:
        assert parts[0] == list(planted.STRATEGIES)
        assert [part[0] for part in parts[1:]] == ["uniform", "uniform", "vilem_baseline"]


@pytest.mark.parametrize("method", ["errorbar", "bar"])
def test_an_estimate_without_an_interval_is_not_drawn_as_an_exact_one(tmp_path, method):
    for name, error in (("exact", 0), ("unknown", math.nan)):
        figure, (axes,) = analysis.panels(1)
        getattr(axes, method)(
            [0, 1], [1, 2], yerr=[0.5, error], **analysis.strategy_style("span", method == "bar")
        )
        axes.set(xlim=(-1, 2), ylim=(0, 3))
        analysis.save_figure(figure, tmp_path, name)
    assert "hollow" in (tmp_path / "figures/unknown.txt").read_text()
    assert "hollow" not in (tmp_path / "figures/exact.txt").read_text()
    if method == "bar":
        assert [patch.get_fill() for patch in axes.patches] == [True, False]
    else:
        assert axes.lines[-1].get_markerfacecolor() == "white"
        assert axes.lines[-1].get_xydata().tolist() == [[1, 2]]


def test_a_caption_is_beside_its_figure_and_not_in_it(tmp_path):
    figure, _ = analysis.panels(1)
    analysis.save_figure(figure, tmp_path, "bare")
    analysis.save_figure(figure, tmp_path, "noted", ["Of 100% & more.", "", "Twice.", "Twice."])
    bare, noted = (Image.open(tmp_path / f"figures/{name}.png") for name in ("bare", "noted"))
    assert bare.size == noted.size
    assert (tmp_path / "figures/noted.txt").read_text() == "Of 100% & more. Twice.\n"
    assert (tmp_path / "figures/noted.tex").read_text() == "\\caption{Of 100\\% \\& more. Twice.}\n"
