"""What every plot shares: a figure outside pyplot, colours, and estimates drawn with their intervals."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from mechsteer.stats import Estimate

# Okabe and Ito's colours. Shapes and hatching repeat what they say, for print in grey.
COLOURS = BLUE, RED, GREEN, PINK, ORANGE, SKY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
)
GREY, PALE = "#666666", "#BBBBBB"
SHARE = (-0.04, 1.04)  # limits that leave room for a marker at 0 or 1
Look = dict[str, Any]  # matplotlib's keywords
_MARKERS = "os^Dv<>"


class Plot(Figure):
    """Jupyter shows a plain Figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def new_figure(width: float, height: float) -> Figure:
    return Plot(figsize=(width, height), layout="constrained")


def style(number: int) -> Look:
    return {"color": COLOURS[number % len(COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def short(name: str, width: int = 40) -> str:
    """A user's name on one line. Names often differ only at the end, so the middle goes."""
    line = "".join(letter if letter.isprintable() else " " for letter in name)
    return line if len(line) <= width else f"{line[: width // 2]}…{line[1 - width // 2 :]}"


def errors(estimates: Sequence[Estimate]) -> np.ndarray:
    """The lengths of error bars. An undefined interval is NaN, and is not drawn."""
    return np.array([[e - e.low for e in estimates], [e.high - e for e in estimates]]).clip(min=0)


def curve(axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], **look: Any) -> Any:
    """A line through the estimates, in a band of their intervals."""
    low, high = [e.low for e in estimates], [e.high for e in estimates]
    if len(x) > 1:
        axes.fill_between(x, low, high, color=look["color"], alpha=0.13, linewidth=0)
    else:
        axes.vlines(x, low, high, color=look["color"])
    return axes.plot(x, estimates, markersize=5, **look)[0]


def finished(figure: Figure, title: str) -> Figure:
    figure.suptitle(title, fontsize="medium", fontweight="bold")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    for text in figure.findobj(Text):  # a label such as "$5 or $10" is no formula
        text.set(parse_math=False, usetex=False)
    return figure
