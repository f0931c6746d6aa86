"""Provenance as an extra field of another tool's file, so that it survives the way out and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mechsteer import storage
from mechsteer.runtime.provenance import Provenance
from mechsteer.storage import PathLike
from mechsteer.vectors.vector import SteeringVector

FIELD = "mechsteer"
_KIND = "export"


def write_stamp(vectors: Sequence[SteeringVector]) -> str:
    known = next((vector.provenance for vector in vectors if vector.provenance), None)
    fitted_on = frozenset().union(*{vector.fitted_on for vector in vectors})
    return storage.stamp(_KIND, {"provenance": known and known.to_json(), "fitted_on": sorted(fitted_on)})


def read_stamp(path: PathLike, stamp: str | None) -> dict[str, Any]:
    """Fields for `SteeringVector`; none if another tool wrote the file."""
    if stamp is None:
        return {}
    body = storage.unstamp(path, _KIND, stamp)
    provenance = body["provenance"] and Provenance(**body["provenance"])
    return {"provenance": provenance, "fitted_on": frozenset(body["fitted_on"])}
