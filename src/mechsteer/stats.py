"""Estimates with 95% intervals. Rows of one group are not independent, so groups set the width."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import optimize, special

Values = Float[np.ndarray, " row"]
_Z = float(special.ndtri(0.975))


class Estimate(float):
    """A number with its interval and the count behind it. It is NaN, and shows as "n/a", when undefined."""

    low: float
    high: float
    n: int
    p_value: float  # against no difference; NaN for anything but a difference

    def __new__(
        cls,
        value: float = math.nan,
        low: float = math.nan,
        high: float = math.nan,
        n: int = 0,
        p_value: float = math.nan,
    ) -> Estimate:
        self = super().__new__(cls, value)
        vars(self).update(low=float(low), high=float(high), n=int(n), p_value=float(p_value))
        return self

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An estimate cannot be changed.")

    @property
    def value(self) -> float:
        return float(self)

    def __repr__(self) -> str:
        if math.isnan(self):
            return "n/a"
        interval = "no interval" if math.isnan(self.low) else f"{self.low:.3f}, {self.high:.3f}"
        return f"{self.value:.3f} [{interval}]"

    def to_json(self) -> dict[str, Any]:
        return {
            name: number for name, number in {"value": self.value, **vars(self)}.items() if number == number
        }


def rate(hits: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Wilson's interval, on the number of independent rows that would give the spread seen between groups."""
    totals, sizes = _by_group(hits, groups)
    n = sizes.sum()
    if not n:
        return Estimate()
    share = totals.sum() / n
    effective = n**2 / (sizes**2).sum()  # as if each group always agreed with itself
    if 1 < len(sizes) < n and 0 < share < 1:
        variance = _variance_of_mean(totals, sizes) * (_t(len(sizes)) / _Z) ** 2
        effective = np.clip(share * (1 - share) / max(variance, 1e-12), effective, n)
    shrink = _Z**2 / effective
    centre = (share + shrink / 2) / (1 + shrink)
    half = _Z * math.sqrt((share * (1 - share) + shrink / 4) / effective) / (1 + shrink)
    return Estimate(share, centre - half if share > 0 else 0, centre + half if share < 1 else 1, n)


def mean(values: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Student's interval. Undefined values are left out of the mean and of n."""
    totals, sizes = _by_group(values, groups)
    if not len(sizes):
        return Estimate()
    centre = totals.sum() / sizes.sum()
    half = _t(len(sizes)) * math.sqrt(_variance_of_mean(totals, sizes)) if len(sizes) > 1 else math.nan
    return Estimate(centre, centre - half, centre + half, sizes.sum())


def paired_difference(hits: ArrayLike, reference: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """The change in a rate on the same rows, with Agresti and Min's interval and an exact sign-flip test.

    Where every group is one row, the test is McNemar's.
    """
    totals, sizes = _by_group(np.asarray(hits, dtype=float) - np.asarray(reference, dtype=float), groups)
    if not len(sizes):
        return Estimate()
    value, size = totals.sum() / sizes.sum(), sizes.mean()
    # Two imagined groups, half a change each way, keep the interval open when nothing changed.
    padded = sizes.sum() + 2 * size
    centre = totals.sum() / padded
    half = _Z * math.sqrt(((totals - centre * sizes) ** 2).sum() + size**2 * (1 + 2 * centre**2)) / padded
    chances = np.ones(1)
    for step in np.abs(totals[totals != 0]).astype(int):
        chances = (np.pad(chances, (0, step)) + np.pad(chances, (step, 0))) / 2
    p_value = min(1.0, 2 * chances[: int(np.abs(totals).sum() - abs(totals.sum())) // 2 + 1].sum())
    return Estimate(
        value, max(-1, min(value, centre - half)), min(1, max(value, centre + half)), sizes.sum(), p_value
    )


def auc(scores: ArrayLike, positive: ArrayLike, groups: ArrayLike | None = None) -> Estimate:
    """Area under the ROC curve, ties counting a half. Newcombe's score interval stays open at 1."""
    from scipy.stats import mannwhitneyu

    values, is_positive = np.asarray(scores, dtype=float), np.asarray(positive, dtype=bool)
    if is_positive.all() or not is_positive.any() or np.isnan(values).any():
        return Estimate()
    wins = mannwhitneyu(values[is_positive], values[~is_positive], method="asymptotic").statistic
    area = wins / (is_positive.sum() * (~is_positive).sum())
    units = np.arange(len(values)) if groups is None else np.asarray(groups)
    m, n = len(set(units[is_positive])), len(set(units[~is_positive]))

    def excess(truth: float) -> float:
        spread = 1 + ((m + n) / 2 - 1) * ((1 - truth) / (2 - truth) + truth / (1 + truth))
        return abs(truth - area) - _Z * math.sqrt(truth * (1 - truth) * spread / (m * n))

    low = optimize.brentq(excess, 0, area - 1e-12) if area > 0 else 0
    high = optimize.brentq(excess, area + 1e-12, 1) if area < 1 else 1
    return Estimate(area, low, high, len(values))


def effect_size(scores: Values, positive: Any) -> float:
    """Cohen's d."""
    spread = math.sqrt((scores[positive].var() + scores[~positive].var()) / 2)
    return float(scores[positive].mean() - scores[~positive].mean()) / max(spread, 1e-12)


def _by_group(values: ArrayLike, groups: ArrayLike | None) -> tuple[Values, Values]:
    numbers = np.asarray(values, dtype=float)
    defined = ~np.isnan(numbers)
    units = np.arange(len(numbers)) if groups is None else np.asarray(groups)
    index = np.unique(units[defined], return_inverse=True)[1]
    return np.bincount(index, numbers[defined]).astype(float), np.bincount(index).astype(float)


def _variance_of_mean(totals: Values, sizes: Values) -> float:
    residuals = totals - sizes * totals.sum() / sizes.sum()
    return (residuals**2).sum() * len(sizes) / (len(sizes) - 1) / sizes.sum() ** 2


def _t(n_groups: int) -> float:
    return float(special.stdtrit(n_groups - 1, 0.975))


def encode_estimates(tree: Any) -> Any:
    """`tree` with each estimate spelled out, since JSON would keep only its value."""
    if isinstance(tree, Estimate):
        return {"$estimate": tree.to_json()}
    if isinstance(tree, dict):
        return {key: encode_estimates(value) for key, value in tree.items()}
    return [encode_estimates(value) for value in tree] if isinstance(tree, list | tuple) else tree


def decode_estimates(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return [decode_estimates(value) for value in tree] if isinstance(tree, list) else tree
    if "$estimate" in tree:
        return Estimate(**tree["$estimate"])
    return {key: decode_estimates(value) for key, value in tree.items()}
