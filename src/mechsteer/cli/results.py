"""Results as JSON for scripts, and tables for what the library has no result class for."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mechsteer as ms
from mechsteer.display import Tabular, table

# By class: its kind, and the attributes that a script can rely on. Titles of tables are for people.
_FIELDS = {
    "TraceSet": ("traces", "hooks poolings layers steering provenance"),
    "LayerSweep": (
        "sweep",
        "positive negative seed best_layer best_pooling test_auc baselines by_layer by_category provenance",
    ),
    "SteeringVector": ("vector", "name layer norm typical_norm details provenance"),
    "Monitor": ("monitor", "tables"),
    "Evaluation": ("evaluation", "summary by_category conditions left_out settings provenance"),
    "Search": ("search", "verdict best frontier screen evaluation"),
    "PairEvaluation": ("pairs", "positive left_out tables"),
    "Defense": ("defense", "notes steers monitors"),
    "RedTeamResult": ("attack", "bypass_rate plain_rate by_family left_out settings provenance"),
    "Hardening": ("hardening", "rounds settings defense"),
    "Steer": ("steer", "vector strength unit op positions when"),
    "Combination": ("gate", "mode gates"),
}


class Listing(Tabular):
    """Titled tables for people, and `fields` for scripts."""

    def __init__(self, kind: str, tables: Mapping[str, Any], **fields: Any) -> None:
        self.fields, self._tables = {"kind": kind, **fields}, tables

    def tables(self) -> dict[str, Any]:
        return {
            title: table(rows) if isinstance(rows, list) else rows for title, rows in self._tables.items()
        }


def with_attribution(evaluation: Any) -> Listing:
    attribution = ms.attribution_table(evaluation)
    tables = evaluation.tables() | ({} if attribution.empty else {"Refusal with each steer": attribution})
    return Listing(tables=tables, **as_json(evaluation), attribution=attribution)


def as_json(value: Any) -> Any:
    """An estimate keeps its interval, and whatever is undefined is null."""
    name = type(value).__name__  # asking with isinstance would import torch for every verb
    if isinstance(value, Listing):
        return as_json(value.fields)
    if name in _FIELDS or isinstance(value, Tabular):
        kind, fields = _FIELDS.get(name, (name.lower(), "tables"))
        return {"kind": kind} | {field: _field(value, field) for field in fields.split()}
    if name == "Estimate":
        return as_json({"value": value.value, **vars(value)})
    if name == "Provenance":
        return value.summary()
    if name == "DataFrame":
        return [as_json(dict(zip(value.columns, row, strict=True))) for row in value.to_numpy(dtype=object)]
    if isinstance(value, Mapping):
        return {str(key): as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if hasattr(value, "tolist"):  # numpy's numbers
        return as_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def _field(result: Any, name: str) -> Any:
    value = getattr(result, name)
    if name == "tables":
        return [{"title": title, "rows": as_json(frame)} for title, frame in value().items()]
    return as_json(value() if callable(value) else value)
