"""Choosing among directions on held-out prompts: the procedure behind the layer sweep and monitors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mechsteer.errors import InputError
from mechsteer.prompts.splits import Split, distinct_rows
from mechsteer.runtime.pooling import RAGGED, SENTENCES
from mechsteer.traces.trace_set import Column, TraceSet
from mechsteer.vectors.building import fit_vectors
from mechsteer.vectors.directions import Contrast
from mechsteer.vectors.vector import SteeringVector


def split_contrast(
    traces: TraceSet | Split[TraceSet], positive: str, negative: str, seed: int
) -> Split[Contrast]:
    """The two classes within `traces.split(seed)`, or a given split. Held-out duplicates count once."""
    if isinstance(traces, TraceSet):
        Contrast.of(traces, positive, negative)
        traces = traces.split(seed)
    return Split(*_contrasts(traces, positive, negative))


def hold_out(train: Contrast, seed: int) -> list[Contrast]:
    """Three quarters of the training prompts, and the rest."""
    return _contrasts(train.traces.split(seed, (0.75, 0.25, 0))[:2], train.positive, train.negative)


def _contrasts(parts: Sequence[TraceSet], positive: str, negative: str) -> list[Contrast]:
    kept = [parts[0], *(part.take(distinct_rows(part.prompts)) for part in parts[1:])]
    for name, part in zip(Split._fields, kept, strict=False):
        for label in sorted({positive, negative} - set(part.prompts.labels)):
            raise InputError(
                f"The class {label!r} has too few distinct prompts or groups to put one in the {name} split. "
                "Give it at least 5."
            )
    return [Contrast.of(part, positive, negative) for part in kept]


def fit_candidates(contrast: Contrast, columns: list[Column], method: str) -> dict[Column, SteeringVector]:
    """A vector for each column at which the classes differ."""
    vectors = fit_vectors(contrast, columns, method, skip_zero=True)
    if not vectors:
        raise InputError(
            f"{contrast.positive!r} and {contrast.negative!r} have the same mean at every layer: "
            "every vector is zero. Check the labels, or record other layers."
        )
    return vectors


def candidate_columns(
    traces: TraceSet, layers: Iterable[int] | None, poolings: Iterable[str] | None
) -> list[Column]:
    pooled = [name for name in traces.poolings if name not in RAGGED] if poolings is None else list(poolings)
    columns = [
        traces.column(layer, name, ragged=name == SENTENCES)
        for layer in (traces.layers if layers is None else layers)
        for name in pooled
    ]
    if not columns:
        raise InputError(
            "These traces hold no pooled hook_resid_post. Record layers with 'mean' or 'last' pooling."
        )
    return columns
