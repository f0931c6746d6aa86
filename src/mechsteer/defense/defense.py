"""A saved, shareable set of gated steers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mechsteer import storage
from mechsteer.display import Tabular, table
from mechsteer.errors import InputError
from mechsteer.steering.policy import Steers, as_steers, describe_steer
from mechsteer.storage import Json, PathLike
from mechsteer.vectors.gates import Gate, Monitor, gate_from_tree, gate_to_tree, monitors_of
from mechsteer.vectors.vector import Steer, SteeringVector

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Defense(Tabular):
    """Goes wherever steers do. `notes` says how it was chosen."""

    steers: tuple[Steer, ...]
    notes: str

    def __init__(self, steers: Steers, notes: str = "") -> None:
        vars(self).update(steers=as_steers(steers), notes=notes)
        if not self.steers:
            raise InputError("A defense needs at least one steer, such as vector.at(0.5, when=monitor).")

    def __iter__(self) -> Iterator[Steer]:
        return iter(self.steers)

    @property
    def gates(self) -> list[Gate]:
        return list(dict.fromkeys(steer.when for steer in self if steer.when is not None))

    @property
    def monitors(self) -> list[Monitor]:
        return list(dict.fromkeys(monitor for gate in self.gates for monitor in monitors_of(gate)))

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        return storage.write_tree(path, "defense", self.to_tree(), overwrite=overwrite)

    def to_tree(self) -> Json:
        gates = self.gates
        steers = [
            {
                **vars(steer),
                "vector": steer.vector.to_tree(),
                "when": None if steer.when is None else gates.index(steer.when),
            }
            for steer in self
        ]
        return {"steers": steers, "gates": list(map(gate_to_tree, gates)), "notes": self.notes}

    def tables(self) -> dict[str, DataFrame]:
        shown = ("vector", "layer", "strength", "unit", "op", "positions")
        rows = [
            {key: describe_steer(steer)[key] for key in shown} | {"gated": steer.when is not None}
            for steer in self
        ]
        tables = {f"Defense. {self.notes}".strip(): table(rows)}
        for monitor in self.monitors:
            tables |= monitor.tables()
        return tables


def load_defense(path: PathLike) -> Defense:
    return defense_from_tree(storage.read_tree(path, "defense"))


def defense_from_tree(tree: Json) -> Defense:
    gates = {None: None} | dict(enumerate(map(gate_from_tree, tree["gates"])))
    steers = [
        Steer(**{**steer, "vector": SteeringVector.from_tree(steer["vector"]), "when": gates[steer["when"]]})
        for steer in tree["steers"]
    ]
    return Defense(steers, tree["notes"])
