import io
import sys
from dataclasses import replace

import pytest
import synthetic
from matplotlib.figure import Figure
from matplotlib.text import Text

import mechsteer as ms

NOT_MATH = r"_costs $\frac$ 5"  # a formula that fails to parse, and a name that legends skip


def words(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=40)
    return "\n".join(text.get_text() for text in figure.findobj(Text))


@pytest.mark.filterwarnings("error")
def test_plots_draw_names_as_given_without_pyplot(sweep, make_evaluation, make_attack, hardened, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    named = replace(sweep, positive=NOT_MATH, projections={NOT_MATH: [1.0], "benign": [1.0, 1.0]})
    prompts = [ms.Prompt("One prompt, so no interval on a mean", NOT_MATH)]
    figures = [
        ms.plot_layers(named),
        ms.plot_projections(named),
        ms.plot_tradeoff(make_evaluation({NOT_MATH: [sweep.vector.at(1)]}, prompts)),
        ms.plot_attack(make_attack(prompts, ["plain", NOT_MATH])),
    ]
    assert all(isinstance(figure, Figure) and NOT_MATH in words(figure) for figure in figures)
    assert f"{NOT_MATH} (n = 1)" in words(figures[1])
    assert ms.plot_hardening(hardened)._repr_png_().startswith(b"\x89PNG")


def test_the_layer_plot_holds_the_sweeps_numbers(sweep):
    lines = {
        line.get_label().split(" (")[0]: line.get_ydata() for line in ms.plot_layers(sweep).axes[0].lines
    }
    assert list(lines["last"]) == [row["auc"] for row in sweep.layer_rows if row["pooling"] == "last"]
    assert all(lines[name][0] == area for name, area in sweep.baselines.items())


def test_the_tradeoff_shows_every_condition_and_its_degenerate_share(sweep, make_evaluation):
    result = make_evaluation({f"at {step / 10}": [sweep.vector.at(step / 10)] for step in range(1, 17)})
    scatter, _, bars, _ = ms.plot_tradeoff(result).axes
    points = {tuple(point) for line in scatter.lines for point in line.get_xydata()}
    for name in result.conditions:
        assert (result.mean(name, "coherence", "attack"), result.rate(name, "attack")) in points
    tags = [number for text in scatter.texts for number in text.get_text().replace("\n", ",").split(",")]
    assert sorted(map(int, tags)) == list(range(17))
    hatched = sorted(bar.get_width() for bar in bars.patches if bar.get_hatch())
    assert hatched == pytest.approx(
        sorted(result.rate(name, "attack", "degenerate") for name in result.conditions)
    )


def test_attack_curves_follow_the_budget(make_attack):
    result = make_attack(synthetic.labelled(12, 0))
    [curve] = [axes for axes in ms.plot_attack(result).axes if axes.get_title() == "perturbation"]
    expected = [[size, result.rate("perturbation", budget=size)] for size in (0.1, 0.3, 1.0)]
    assert curve.lines[0].get_xydata().tolist() == expected


def test_an_undefined_rate_is_not_drawn(hardened):
    assert "rewritten" not in words(ms.plot_hardening(hardened))
