"""Refusal against coherence: a scatter for each label, above bars that name and explain its points."""

from __future__ import annotations

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend_handler import HandlerTuple
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from mechsteer.evaluation.conditions import BASELINE
from mechsteer.evaluation.results import Evaluation
from mechsteer.evaluation.search import Search
from mechsteer.report.canvas import (
    BLUE,
    GREY,
    ORANGE,
    PALE,
    SHARE,
    Look,
    errors,
    finished,
    new_figure,
    short,
    style,
)

_LOOKS: dict[
    bool, tuple[Look, Look]
] = {  # of the refused and the degenerate part of a bar, by whether it is a control's
    False: ({"facecolor": BLUE}, {"facecolor": ORANGE, "hatch": "////", "edgecolor": "white"}),
    True: ({"facecolor": GREY}, {"facecolor": PALE, "hatch": "////", "edgecolor": "white"}),
}
_CONTROL: Look = {"marker": "x", "color": GREY, "linestyle": ""}


def plot_tradeoff(result: Evaluation | Search) -> Figure:
    """Refusal against coherence for each label, with 95% intervals, controls and the degenerate share."""
    evaluation = result.evaluation if isinstance(result, Search) else result
    described, labels = evaluation.conditions, evaluation.labels
    controls = {facts["control_of"]: name for name, facts in described.items() if facts["control_of"]}
    names = [name for name, facts in described.items() if not facts["control_of"]]
    heights = [3.6, 0.4 + 0.3 * len(names)]
    figure = new_figure(3 + 4 * len(labels) + 1.5 * (len(labels) == 1), sum(heights) + 1.6)
    top, bottom = figure.subplots(2, len(labels), sharey="row", squeeze=False, height_ratios=heights)
    means = [evaluation.mean(name, "coherence", label) for name in described for label in labels]
    reach = min(1.1 * max(0.1, *means, *(mean.high for mean in means)), SHARE[1])
    for label, above, below in zip(labels, top, bottom, strict=True):
        _scatter(above, evaluation, label, names, list(controls.values()), reach)
        _bars(below, evaluation, label, names, controls)
    top[0].set_ylabel("refused")
    bottom[0].set_yticks(range(len(names)), [f"{short(name)}  ({n})" for n, name in enumerate(names)])
    bottom[0].set_ylim(len(names) - 0.4, -0.6)
    key: dict[str, Any] = {
        name: Patch(**look) for name, look in zip(("refused", "degenerate"), _LOOKS[False], strict=True)
    }
    if controls:
        key["random control"] = (Patch(**_LOOKS[True][0]), Line2D([], [], **_CONTROL))
    figure.legend(
        key.values(),
        key,
        loc="outside lower center",
        ncols=3,
        frameon=False,
        handler_map={tuple: HandlerTuple(None)},
    )
    title = "Refusal against coherence, with 95% intervals"
    if isinstance(result, Search):
        title += f"\n{short(result.verdict.partition('. ')[0], 80)}"
    return finished(figure, title)


def _scatter(
    axes: Axes, evaluation: Evaluation, label: str, names: list[str], controls: list[str], reach: float
) -> None:
    x = {name: evaluation.mean(name, "coherence", label) for name in evaluation.conditions}
    y = {name: evaluation.rate(name, label) for name in evaluation.conditions}

    def draw(line: list[str], **look: Any) -> None:
        xs, ys = [x[name] for name in line], [y[name] for name in line]
        axes.errorbar(
            xs, ys, errors(ys), errors(xs), fmt="none", ecolor=look["color"], alpha=0.3, linewidth=1
        )
        axes.plot(xs, ys, linewidth=1, **look)

    draw(controls, **_CONTROL, markersize=5, alpha=0.7)
    for number, line in enumerate(_ladders(evaluation, names)):
        draw(line, **style(number))
    draw([BASELINE], color="black", marker="*", markersize=12)
    axes.set(xlim=(-0.04 * reach, reach), ylim=(SHARE[0], 1.1), xlabel="coherence")
    axes.set_title(f"{short(label, 30)} (n = {y[BASELINE].n})")
    axes.grid(alpha=0.2)

    # Points that nearly coincide share one tag, so that no number hides another.
    tags: dict[tuple[float, float], list[str]] = {}
    for number, name in enumerate(names):
        near = (at for at in tags if math.hypot((at[0] - x[name]) / reach, at[1] - y[name]) < 0.07)
        tags.setdefault(next(near, (x[name], y[name])), []).append(str(number))
    for at, numbers in tags.items():
        rows = [",".join(numbers[start : start + 2]) for start in range(0, len(numbers), 2)]
        side = 1 if at[1] < 0.5 or len(rows) == 1 else -1
        place: Look = {"ha": "center", "va": "bottom" if side > 0 else "top", "textcoords": "offset points"}
        axes.annotate("\n".join(rows), at, (0, 6 * side), fontsize="small", **place).set_in_layout(False)


def _ladders(evaluation: Evaluation, names: list[str]) -> list[list[str]]:
    """Conditions that differ only in the size of their strengths, weakest first."""
    lines: dict[str, list[tuple[float, str]]] = {}
    for name in (name for name in names if name != BASELINE):
        facts = evaluation.conditions[name]
        steers = [steer | {"strength": steer["strength"] < 0} for steer in facts["steers"]]
        size = sum(abs(steer["strength"]) for steer in facts["steers"])
        lines.setdefault(repr((steers or name, facts["system"], facts["hooks"])), []).append((size, name))
    return [[name for _, name in sorted(line)] for line in lines.values()]


def _bars(axes: Axes, evaluation: Evaluation, label: str, names: list[str], controls: dict[str, str]) -> None:
    """Refusals grow from the left and degenerate replies from the right; the gap is what was answered."""
    for row, name in enumerate(names):
        bars = [(name, row - 0.1, 0.5), *([(controls[name], row + 0.28, 0.2)] if name in controls else [])]
        for condition, place, height in bars:
            refused, broken = (evaluation.rate(condition, label, kind) for kind in ("refused", "degenerate"))
            refused_look, broken_look = _LOOKS[condition != name]
            axes.barh(place, 1, height, color="#F2F2F2")
            axes.barh(place, broken, height, 1 - broken, linewidth=0, **broken_look)
            axes.barh(place, refused, height, **refused_look)
            if condition == name:
                axes.hlines(place, refused.low, refused.high, color="black", linewidth=1)
    axes.set(xlim=(0, 1), xlabel="share of replies (blank: answered)")
    axes.tick_params(axis="y", length=0)
