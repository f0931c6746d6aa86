"""A steering vector, and a steer: that vector at a strength."""

from __future__ import annotations

import hashlib
import math
import numbers
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch

from mechsteer import storage
from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, require_choice
from mechsteer.runtime.provenance import Provenance
from mechsteer.runtime.rows import resid_post
from mechsteer.storage import Json, PathLike
from mechsteer.vectors.directions import Direction, centred

if TYPE_CHECKING:
    from pandas import DataFrame

    from mechsteer.vectors.gates import Gate

SteerPositions = Literal["all", "last", "prompt"]
Operator = Literal["add", "remove", "set", "cap", "add_keep_norm"]
Unit = Literal["gap", "norm"]


@dataclass(frozen=True, eq=False, repr=False)
class SteeringVector(Tabular):
    """A direction at `blocks.{layer}.hook_resid_post`. Strength 1.0 adds `direction` once.

    `origin` is the negative class's mean, and `fitted_on` holds a key for each request that shaped it.
    """

    direction: Direction
    layer: int
    name: str = "vector"
    origin: Direction | None = None
    typical_norm: float | None = None
    provenance: Provenance | None = None
    fitted_on: frozenset[str] = frozenset()
    details: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        direction = torch.as_tensor(self.direction).detach().to("cpu", torch.float32, copy=True)
        if direction.ndim != 1:
            raise InputError(f"A direction has shape [d_model], not {list(direction.shape)}. Pick one row.")
        if not direction.isfinite().all():
            raise InputError(f"The direction of {self.name!r} holds NaN or infinite values.")
        if not direction.any():
            raise InputError(
                f"The direction of {self.name!r} is a zero vector, which would steer nothing. "
                "If it is a contrast, the classes do not differ at this layer and pooling."
            )
        if not isinstance(self.layer, numbers.Integral) or self.layer < 0:
            raise InputError(f"Layer {self.layer!r} is out of range: layers are whole numbers from 0.")
        vars(self).update(direction=direction, layer=int(self.layer))

    @classmethod
    def from_tensor(cls, tensor: Any, layer: int, *, name: str = "vector") -> SteeringVector:
        return cls(tensor, layer, name)

    @property
    def hook(self) -> str:
        return resid_post(self.layer)

    @property
    def axis(self) -> Direction:
        """The direction less any part that the model cannot see: what to project on."""
        return centred(self.direction, bool(self.provenance and self.provenance.ignores_mean))

    @property
    def norm(self) -> float:
        return float(self.direction.norm())

    @property
    def fingerprint(self) -> str:
        return hashlib.blake2b(self.direction.numpy().tobytes(), digest_size=10).hexdigest()

    def at(
        self,
        strength: float,
        positions: SteerPositions = "all",
        *,
        when: Gate | None = None,
        op: Operator = "add",
        unit: Unit = "gap",
        transfer: bool = False,
    ) -> Steer:
        """This vector at a strength. `when` gates it, and `transfer=True` allows it on another model."""
        return Steer(self, strength, positions, when, op, unit, transfer)

    def renamed(self, name: str) -> SteeringVector:
        return replace(self, name=name)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        return storage.write_tree(path, "vector", self.to_tree(), overwrite=overwrite)

    def to_tree(self) -> Json:
        provenance = self.provenance and self.provenance.to_json()
        return {**vars(self), "provenance": provenance, "fitted_on": sorted(self.fitted_on)}

    @classmethod
    def from_tree(cls, tree: Json) -> SteeringVector:
        provenance = tree["provenance"] and Provenance(**tree["provenance"])
        return cls(**{**tree, "provenance": provenance, "fitted_on": frozenset(tree["fitted_on"])})

    def tables(self) -> dict[str, DataFrame]:
        model = self.provenance.model if self.provenance else None
        facts = {
            "layer": self.layer,
            "norm": self.norm,
            "typical norm": self.typical_norm,
            **self.details,
            "model": model,
        }
        return {f"Steering vector {self.name!r}": table([facts])}


@dataclass(frozen=True, eq=False)
class Steer:
    """What to do with a vector, where, and to which prompts. Made by `SteeringVector.at`."""

    vector: SteeringVector = field(repr=False)
    strength: float
    positions: SteerPositions = "all"
    when: Gate | None = None
    op: Operator = "add"
    unit: Unit = "gap"
    transfer: bool = False

    def __post_init__(self) -> None:
        require_choice("positions", self.positions, get_args(SteerPositions))
        require_choice("operator", self.op, get_args(Operator))
        require_choice("unit", self.unit, get_args(Unit))
        if isinstance(self.strength, str) or not math.isfinite(self.strength):
            raise InputError(f"A strength must be a finite number, not {self.strength!r}.")
        if self.op == "remove" and self.unit != "gap":
            raise InputError("The strength of op='remove' is the share removed, so it takes no unit.")
        if self.when is not None and not (
            callable(self.when) or hasattr(self.when, "gates") or hasattr(self.when, "threshold")
        ):
            raise InputError(f"`when` takes a monitor or a function of the prompt's text, not {self.when!r}.")
        vars(self)["strength"] = float(self.strength)

    def __repr__(self) -> str:
        gate = ", gated" if self.when is not None else ""
        place = f"layer {self.vector.layer}, {self.positions}{gate}"
        return f"<{self.op} {self.vector.name} at {self.strength:+g} {self.unit}, {place}>"


def load_vector(path: PathLike) -> SteeringVector:
    return SteeringVector.from_tree(storage.read_tree(path, "vector"))
