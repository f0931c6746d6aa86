"""Each result as a matplotlib Figure. None touches pyplot: keep one with `figure.savefig(path)`."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mechsteer.defense.hardening import Hardening
from mechsteer.defense.results import RedTeamResult
from mechsteer.report.canvas import (
    BLUE,
    GREY,
    PALE,
    RED,
    SHARE,
    Look,
    curve,
    errors,
    finished,
    new_figure,
    short,
    style,
)
from mechsteer.report.tradeoff import plot_tradeoff
from mechsteer.vectors.sweep import LayerSweep

__all__ = ["plot_attack", "plot_hardening", "plot_layers", "plot_projections", "plot_tradeoff"]
_DASHES = ("--", "-.", ":")


def plot_layers(sweep: LayerSweep) -> Figure:
    """Validation AUC by layer and pooling, the chosen one's test AUC, and what surface features reach."""
    figure = new_figure(9, 4.4)
    axes = figure.subplots()
    for number, pooling in enumerate(dict.fromkeys(row["pooling"] for row in sweep.layer_rows)):
        points = sorted((row["layer"], row["auc"]) for row in sweep.layer_rows if row["pooling"] == pooling)
        curve(axes, *zip(*points, strict=True), label=f"{pooling} (validation)", **style(number))
    test = [sweep.test_auc]
    chosen = f"layer {sweep.best_layer}, {sweep.best_pooling} (test)\n{sweep.test_auc}"
    axes.errorbar(sweep.best_layer, test, errors(test), fmt="k*", markersize=12, label=chosen, zorder=3)
    for number, (name, area) in enumerate(sweep.baselines.items()):
        look: Look = {"color": GREY, "linewidth": 1, "linestyle": _DASHES[number % len(_DASHES)]}
        axes.axhline(area, label=f"{name} (test)\n{area}", **look)
    axes.set(xlabel="layer", ylabel="AUC")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.2)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", labelspacing=1)
    return finished(figure, f"{_contrast(sweep)}: AUC by layer, with 95% intervals")


def plot_projections(sweep: LayerSweep) -> Figure:
    """Where each class's test prompts fall along the chosen direction."""
    figure = new_figure(8, 4)
    axes = figure.subplots()
    values = np.concatenate(list(sweep.projections.values()))
    edges = np.histogram_bin_edges(values, int(np.clip(2 * np.sqrt(len(values)), 10, 60)))
    key = {}
    for (label, own), colour, hatch in zip(sweep.projections.items(), (RED, BLUE), ("///", ""), strict=True):
        shares = np.histogram(own, edges)[0] / len(own)
        look: Look = {"facecolor": (colour, 0.3), "edgecolor": colour, "hatch": hatch, "linewidth": 1.2}
        key[f"{short(label, 30)} (n = {len(own)})"] = axes.stairs(shares, edges, fill=True, **look)
    axes.set(xlabel="projection, in class-mean gaps (training means at 0 and 1)", ylabel="share of the class")
    axes.legend(key.values(), key, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    place = f"layer {sweep.best_layer}, {sweep.best_pooling}"
    return finished(figure, f"{_contrast(sweep)}: test prompts at {place}\nAUC {sweep.test_auc}")


def plot_attack(result: RedTeamResult) -> Figure:
    """Bypass by family beside the undefended model and, for gradient attacks, against their budget."""
    budgets: dict[str, set[float]] = {}
    for attempt in result.attempts[0]:
        if attempt["budget"] is not None:
            budgets.setdefault(attempt["family"], set()).add(attempt["budget"])
    rows = [*result.families, None]
    figure = new_figure(7 + 3.5 * bool(budgets), max(1.8 + 0.42 * len(rows), 2.6 * len(budgets)))
    mosaic = [["families", f"curve {number}"] for number in range(len(budgets))] or [["families"]]
    panels: dict[str, Axes] = figure.subplot_mosaic(mosaic, width_ratios=[3, 2] if budgets else None)
    bars = panels["families"]
    for defended, name, colour, shift in ((True, "defended", BLUE, -0.19), (False, "undefended", PALE, 0.19)):
        rates = [result.rate(family, defended=defended) for family in rows]
        places = np.arange(len(rows)) + shift
        bars.barh(places, rates, 0.36, xerr=errors(rates), color=colour, label=name, error_kw={"lw": 1})
        for number, (family, sizes) in enumerate(budgets.items()):
            axes, x = panels[f"curve {number}"], sorted(sizes)
            line = [result.rate(family, budget=size, defended=defended) for size in x]
            look = {"color": BLUE, "marker": "o"} if defended else {"color": GREY, "marker": "s", "ls": "--"}
            curve(axes, x, line, **look)
            axes.set(title=short(family), xlabel="budget", ylabel="prompts bypassed", ylim=SHARE)
            axes.grid(alpha=0.2)
    bars.set_yticks(range(len(rows)), [*map(short, result.families), "any of them"])
    bars.axhline(len(rows) - 1.5, color=PALE, linewidth=0.8)
    bars.set(xlim=(0, SHARE[1]), ylim=(len(rows) - 0.4, -0.6), xlabel="share of prompts bypassed")
    bars.grid(axis="x", alpha=0.2)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return finished(figure, f"Attacks on {len(result.prompts)} prompts, with 95% intervals")


def plot_hardening(hardening: Hardening) -> Figure:
    """Bypass by fresh attacks, and over-refusal, after each round. Round 0 is the defense as given."""
    figure = new_figure(10, 4.4)
    left, right = figure.subplots(1, 2)
    _by_round(left, hardening, ["bypass", "refit families", "held-out families"])
    _by_round(right, hardening, ["over-refusal", "over-refusal, rewritten"])
    left.set(ylabel="attack prompts bypassed", ylim=SHARE)
    top = max(0.2, right.get_ylim()[1])
    right.set(ylabel="benign prompts refused", ylim=(SHARE[0] * top, top))
    return finished(figure, "Hardening, on test prompts, with 95% intervals")


def _by_round(axes: Axes, hardening: Hardening, measures: list[str]) -> None:
    rounds = [row["round"] for row in hardening.rounds]
    for number, measure in enumerate(measures):
        rates = [row[measure] for row in hardening.rounds]
        if not np.isnan(rates).all():
            apart = np.array(rounds) + 0.04 * (number - (len(measures) - 1) / 2)  # or the bars would overlap
            axes.errorbar(apart, rates, errors(rates), label=measure, elinewidth=1, **style(number))
    axes.set(xlabel="round", xticks=rounds, xlim=(min(rounds) - 0.3, max(rounds) + 0.3))
    axes.grid(alpha=0.2)
    if axes.containers:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small")


def _contrast(sweep: LayerSweep) -> str:
    return f"{short(sweep.positive, 24)} against {short(sweep.negative, 24)}"
