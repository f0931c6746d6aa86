"""The direction that separates two classes, by four methods. Sums are in float64 and stream from disk."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float
from threadpoolctl import ThreadpoolController
from torch import Tensor

from mechsteer.errors import InputError
from mechsteer.prompts.splits import clusters
from mechsteer.traces.trace_set import Column, TraceSet

METHODS = ("mean_diff", "pca", "logistic", "lda")
Direction = Float[Tensor, " d_model"]


@dataclass(frozen=True)
class Contrast:
    """The traces of two classes."""

    traces: TraceSet
    positive: str
    negative: str

    @classmethod
    def of(cls, traces: TraceSet, positive: str, negative: str) -> Contrast:
        if positive == negative:
            raise InputError(
                f"The positive and negative class are both {positive!r}. Name two different labels."
            )
        both = traces.take(
            sorted(traces.prompts.require_label(positive) + traces.prompts.require_label(negative))
        )
        both.prompts.require_one_label_each()
        return cls(both, positive, negative)

    @cached_property
    def is_positive(self) -> Bool[np.ndarray, " prompt"]:
        return np.array(self.traces.prompts.labels) == self.positive

    @cached_property
    def groups(self) -> list[int]:
        return clusters(self.traces.prompts)

    def means(self, columns: list[Column]) -> dict[Column, Float[Tensor, "2 d_model"]]:
        """The positive and the negative class's mean at each column, in one pass over the traces."""
        membership = torch.tensor(np.array([self.is_positive, ~self.is_positive]), dtype=torch.float64)
        return weighted_sums(self.traces, columns, membership / membership.sum(1, keepdim=True))


def weighted_sums(
    traces: TraceSet, columns: list[Column], weights: Float[Tensor, "sum prompt"]
) -> dict[Column, Float[Tensor, "sum d_model"]]:
    width = traces.provenance.d_model
    sums = {column: torch.zeros(len(weights), width, dtype=torch.float64) for column in columns}
    for rows, read in traces.blocks():
        for column in columns:
            sums[column].addmm_(weights[:, rows], read(column).double())
    return sums


def project(
    traces: TraceSet, directions: dict[Column, Float[Tensor, "*several d_model"]]
) -> dict[Column, Float[np.ndarray, "*several prompt"]]:
    scores = {
        column: np.zeros((*direction.shape[:-1], len(traces))) for column, direction in directions.items()
    }
    for rows, read in traces.blocks():
        for column, direction in directions.items():
            scores[column][..., rows] = (direction.double() @ read(column).double().T).numpy()
    return scores


def centred(vectors: Float[Tensor, "... d_model"], ignores_mean: bool) -> Float[Tensor, "... d_model"]:
    """On a LayerNorm model a projection on a centred direction is the same under any weight processing."""
    return vectors - vectors.mean(-1, keepdim=True) if ignores_mean else vectors


def fit_direction(
    contrast: Contrast, column: Column, method: str, means: Float[Tensor, "2 d_model"]
) -> Direction:
    """The method's axis, as long as the gap between the class means along it and pointing to the positive."""
    gap = means[0] - means[1]
    if gap.norm() <= 1e-9 * means.norm():  # equal values averaged over unequal classes differ by rounding
        return torch.zeros_like(gap)
    if method == "mean_diff":
        return gap
    axis = {"pca": _pca, "logistic": _logistic, "lda": _lda}[method](contrast, column, means)
    axis = centred(axis, contrast.traces.provenance.ignores_mean)
    return axis * (axis @ gap) / (axis @ axis)


def _deviations(
    contrast: Contrast, column: Column, means: Float[Tensor, "2 d_model"]
) -> Iterator[Float[Tensor, "row d_model"]]:
    """Each trace less its class's mean, weighted so that the squares add up to the mean class covariance."""
    classes = torch.from_numpy(~contrast.is_positive).long()
    weights = (2 * classes.bincount().double()).rsqrt()[classes, None]
    for rows, read in contrast.traces.blocks():
        deviation = read(column).double() - means[classes[rows]]
        yield centred(deviation, contrast.traces.provenance.ignores_mean) * weights[rows]


def _covariance(
    contrast: Contrast, column: Column, means: Float[Tensor, "2 d_model"]
) -> Float[Tensor, "d_model d_model"]:
    total = means.new_zeros(means.shape[1], means.shape[1])
    for block in _deviations(contrast, column, means):
        total.addmm_(block.T, block)
    return total


def _lda(contrast: Contrast, column: Column, means: Float[Tensor, "2 d_model"]) -> Direction:
    """Correlations shrink toward none by Ledoit and Wolf's rule, here in a form that streams."""
    covariance = _covariance(contrast, column, means)
    variances = covariance.diagonal()
    scale = variances.clamp(min=1e-12 * float(variances.max()) or 1).sqrt()
    correlation, identity = covariance / scale / scale[:, None], torch.eye(len(scale), dtype=scale.dtype)
    fourth_moment = sum(
        (block / scale).square().sum(1).square().sum() for block in _deviations(contrast, column, means)
    )
    noise = fourth_moment - correlation.square().sum() / len(contrast.traces)
    shrinkage = (noise / (correlation - identity).square().sum()).nan_to_num(1).clamp(1e-3, 1)
    gap = centred(means[0] - means[1], contrast.traces.provenance.ignores_mean)
    return torch.linalg.solve(correlation.lerp(identity, shrinkage), gap / scale) / scale


def _pca(contrast: Contrast, column: Column, means: Float[Tensor, "2 d_model"]) -> Direction:
    """The first component of the differences within pairs or, for unpaired classes, of all differences.

    The differences are not centred: that would take out the very gap that is sought.
    """
    ignores_mean = contrast.traces.provenance.ignores_mean
    pair = torch.tensor(contrast.groups).unique(return_inverse=True)[1]
    classes = torch.from_numpy(~contrast.is_positive).long()
    counts = (2 * pair + classes).bincount(minlength=2 * int(pair.max() + 1)).view(-1, 2)
    if counts.all():
        weights = (1 - 2 * classes) / counts[pair, classes].double()
        differences = means.new_zeros(len(counts), means.shape[1])
        for rows, read in contrast.traces.blocks():
            differences.index_add_(
                0, pair[rows], centred(read(column).double(), ignores_mean) * weights[rows, None]
            )
        moment = differences.T @ differences
    else:
        gap = centred(means[0] - means[1], ignores_mean)
        moment = 2 * _covariance(contrast, column, means) + gap.outer(gap)
    return torch.linalg.eigh(moment).eigenvectors[:, -1]


def _logistic(contrast: Contrast, column: Column, means: Float[Tensor, "2 d_model"]) -> Direction:
    from sklearn.linear_model import LogisticRegression

    values = centred(contrast.traces.activations(*column).float(), contrast.traces.provenance.ignores_mean)
    scale = values.sub_(values.mean(0)).std(0)
    scale[scale == 0] = 1
    model = LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000)
    with _thread_pools().limit(limits=1):  # or NumPy's, SciPy's and torch's spin against each other
        model.fit(values.div_(scale).numpy(), contrast.is_positive)
    return torch.from_numpy(model.coef_[0]).double() / scale


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
