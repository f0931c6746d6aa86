"""How several vectors lie to one another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from mechsteer.errors import InputError
from mechsteer.vectors.directions import Direction, centred
from mechsteer.vectors.vector import SteeringVector

if TYPE_CHECKING:
    from pandas import DataFrame


def cosines(vectors: Mapping[str, SteeringVector] | Iterable[SteeringVector]) -> DataFrame:
    """The cosine of every pair, as a square table."""
    from pandas import DataFrame

    listed = list(vectors.values() if isinstance(vectors, Mapping) else vectors)
    names = (
        list(vectors) if isinstance(vectors, Mapping) else distinct_names([vector.name for vector in listed])
    )
    units = torch.nn.functional.normalize(torch.stack(_axes(listed)))
    return DataFrame((units @ units.T).numpy(), index=names, columns=names)


def orthogonalize(
    vector: SteeringVector, against: SteeringVector | Iterable[SteeringVector]
) -> SteeringVector:
    """What is left of `vector` outside the span of the others. Strength 1.0 adds that remainder."""
    others = [against] if isinstance(against, SteeringVector) else list(against)
    if not others:
        return vector
    axis, *spanning = _axes([vector, *others])
    span = torch.nn.functional.normalize(torch.stack(spanning)).T
    remainder = axis - span @ torch.linalg.pinv(span, rtol=1e-6) @ axis
    if remainder.norm() < 1e-5 * axis.norm():
        raise InputError(f"{vector.name!r} lies in the span of the others, so only a zero vector is left.")
    return replace(
        vector,
        direction=remainder,
        fitted_on=vector.fitted_on.union(*(other.fitted_on for other in others)),
        details=vector.details | {"orthogonal_to": ", ".join(other.name for other in others)},
    )


def distinct_names(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} #{number}" for number, name in enumerate(names, start=1)]


def require_comparable(vectors: list[SteeringVector]) -> None:
    if len({len(vector.direction) for vector in vectors}) != 1:
        raise InputError("This takes one or more vectors, all of the same width.")
    known = [vector.provenance for vector in vectors if vector.provenance]
    for other in known[1:]:
        known[0].require_same(other, "One vector", "Use vectors of one model.")


def _axes(vectors: list[SteeringVector]) -> list[Direction]:
    require_comparable(vectors)
    ignores_mean = any(vector.provenance and vector.provenance.ignores_mean for vector in vectors)
    return [centred(vector.direction.double(), ignores_mean) for vector in vectors]
