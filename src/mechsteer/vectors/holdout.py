"""Choosing among directions on held-out prompts: the procedure behind the layer sweep and monitors."""

from __future__ import annotations

from collections.abc import Iterable

from mechsteer.errors import InputError
from mechsteer.prompts.splits import Split, distinct_rows
from mechsteer.traces.trace_set import Column, TraceSet
from mechsteer.vectors.directions import Contrast


def split_contrast(traces: TraceSet, positive: str, negative: str, seed: int) -> Split[Contrast]:
    """The two classes within `traces.split(seed)`. Held-out duplicates count once."""
    Contrast.of(traces, positive, negative)
    train, *held_out = traces.split(seed)
    parts = [train, *(part.take(distinct_rows(part.prompts)) for part in held_out)]
    for name, part in zip(Split._fields, parts, strict=True):
        for label in {positive, negative} - set(part.prompts.labels):
            raise InputError(
                f"The class {label!r} has too few distinct prompts or groups to put one in the {name} split. "
                "Give it at least 5."
            )
    return Split(*(Contrast.of(part, positive, negative) for part in parts))


def candidate_columns(
    traces: TraceSet, layers: Iterable[int] | None, poolings: Iterable[str] | None
) -> list[Column]:
    pooled = [name for name in traces.poolings if name != "tokens"] if poolings is None else list(poolings)
    columns = [
        traces.column(layer, name)
        for layer in (traces.layers if layers is None else layers)
        for name in pooled
    ]
    if not columns:
        raise InputError(
            "These traces hold no pooled hook_resid_post. Record layers with 'mean' or 'last' pooling."
        )
    return columns
