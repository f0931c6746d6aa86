"""One discriminant over several layers and poolings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from mechsteer.errors import InputError
from mechsteer.runtime.pooling import SENTENCES
from mechsteer.runtime.rows import layer_of
from mechsteer.traces.trace_set import Column, TraceSet
from mechsteer.vectors.directions import Contrast, centred
from mechsteer.vectors.vector import SteeringVector

JOINT = "joint"
Layer = TypeVar("Layer", int, str)
Readings = Float[Tensor, "reading column d_model"]
_SHRINKAGE = 0.7  # columns that say much the same need it strong


def three_of(layers: Sequence[Layer]) -> list[Layer]:
    """Spread over the range, and ending at the deepest."""
    return list(dict.fromkeys(layers[math.ceil(third * len(layers) / 3) - 1] for third in (1, 2, 3)))


def fit_joint(contrast: Contrast, columns: list[Column]) -> tuple[SteeringVector, ...]:
    """A vector for each column of three layers. Together they are as long as the gap along them.

    Where a prompt is read by sentence, every sentence of a negative is negative, but only one of a positive
    need be positive. A first fit, on the shortest positives, picks it out.
    """
    traces, hooks = contrast.traces, three_of(list(dict.fromkeys(hook for hook, _ in columns)))
    columns = [column for column in columns if column[0] in hooks]
    ignores_mean = traces.provenance.ignores_mean
    readings = [centred(reading.float(), ignores_mean) for reading in _readings(traces, columns)]
    classes = list(zip(readings, contrast.is_positive, strict=True))
    positives = [reading for reading, is_positive in classes if is_positive]
    negatives = torch.cat([reading for reading, is_positive in classes if not is_positive])
    fewest = min(map(len, positives))
    chosen = torch.cat([reading for reading in positives if len(reading) == fewest])
    axes = _ridge(chosen, negatives)
    if max(map(len, positives)) > 1:
        chosen = torch.stack([reading[(reading * axes).sum((1, 2)).argmax()] for reading in positives])
        axes = _ridge(chosen, negatives)
    axes, origins = centred(axes, ignores_mean), negatives.mean(0)
    if not axes.any():
        raise InputError("The classes do not differ at any layer: every vector is zero. Check the labels.")
    axes = axes * (axes * (chosen.mean(0) - origins)).sum() / axes.square().sum()
    name, fitted_on = (
        f"{contrast.positive}-{contrast.negative}",
        frozenset(p.request_key for p in traces.prompts),
    )
    return tuple(
        SteeringVector(
            axis,
            layer_of(hook) or 0,
            name,
            origin,
            None,
            traces.provenance,
            fitted_on,
            {"pooling": pooling, "method": JOINT},
        )
        for (hook, pooling), axis, origin in zip(columns, axes, origins, strict=True)
        if axis.any()
    )


def _readings(traces: TraceSet, columns: list[Column]) -> list[Readings]:
    if columns[0][1] == SENTENCES:
        return [torch.stack([trace[hook][SENTENCES] for hook, _ in columns], dim=1) for trace in traces]
    return list(torch.stack([traces.activations(*column) for column in columns], dim=1).split(1))


def _ridge(positives: Readings, negatives: Readings) -> Float[Tensor, "column d_model"]:
    """Ridge regression on the class is LDA with shrinkage, and needs no matrix as wide as all the columns."""
    from sklearn.linear_model import RidgeClassifier

    values = torch.cat([positives, negatives])
    scale = values.std(0)
    scale[scale == 0] = torch.inf
    model = RidgeClassifier(alpha=_SHRINKAGE * len(values), class_weight="balanced", copy_X=False)
    model.fit(
        values.sub_(values.mean(0)).div_(scale).flatten(1).numpy(), torch.arange(len(values)) < len(positives)
    )
    return torch.from_numpy(model.coef_).view_as(scale) / scale
