"""Monitors, and the gates made of them that decide which prompts are steered."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechsteer import stats, storage
from mechsteer.display import Tabular, table
from mechsteer.errors import InputError
from mechsteer.runtime.pooling import SENTENCES
from mechsteer.runtime.provenance import Provenance
from mechsteer.storage import Json, PathLike
from mechsteer.traces.trace_set import Column, TraceSet
from mechsteer.vectors.vector import SteeringVector

if TYPE_CHECKING:
    from pandas import DataFrame

Activations = Mapping[Column, Float[Tensor, "prompt *sentence d_model"]]
Margins = Float[Tensor, " prompt"]


class _Combinable:
    def __or__(self, other: Gate) -> Combination:
        return any_of(self, other)  # type: ignore[arg-type]

    def __and__(self, other: Gate) -> Combination:
        return all_of(self, other)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, repr=False)
class Monitor(_Combinable, Tabular):
    """A linear detector, whose score is 0 at the negative class's mean and 1 at the positive's.

    It has one of `vectors` for each layer and pooling that it reads. `supported_rate` is the lowest
    false-positive rate that its validation prompts could set, and `test_rows` what it did on test prompts.
    """

    vectors: tuple[SteeringVector, ...]
    threshold: float
    false_positive_rate: float
    supported_rate: float
    test_rows: list[Json]

    @property
    def columns(self) -> list[Column]:
        return [(vector.hook, vector.details["pooling"]) for vector in self.vectors]

    @property
    def layers(self) -> list[int]:
        return sorted({vector.layer for vector in self.vectors})

    @property
    def poolings(self) -> list[str]:
        return sorted({pooling for _, pooling in self.columns})

    @property
    def provenance(self) -> Provenance | None:
        return self.vectors[0].provenance

    @property
    def recall(self) -> stats.Estimate:
        """On test prompts, at the threshold."""
        return self.test_rows[0]["flagged"]

    def score_activations(self, activations: Activations) -> Float[Tensor, " prompt"]:
        total = torch.zeros(())
        for vector, column in zip(self.vectors, self.columns, strict=True):
            assert vector.origin is not None
            values = activations[column].float()
            total = total + ((values - vector.origin.to(values)) @ vector.direction.to(values)).cpu()
        highest = total.amax(1) if total.ndim == 2 else total  # of a prompt's sentences
        return highest / sum(vector.norm**2 for vector in self.vectors)

    def score(self, traces: TraceSet) -> Float[np.ndarray, " prompt"]:
        self.require_fit(traces.provenance)
        scores, columns = (
            np.zeros(len(traces)),
            [traces.column(*column, ragged=True) for column in self.columns],
        )
        if self.poolings == [SENTENCES]:
            by_prompt = (
                {(hook, name): trace[hook][name][None] for hook, name in columns} for trace in traces
            )
            return np.array([float(self.score_activations(activations)) for activations in by_prompt])
        for rows, read in traces.blocks():
            scores[rows] = self.score_activations({column: read(column) for column in columns}).numpy()
        return scores

    def also_fitted_on(self, keys: frozenset[str]) -> Monitor:
        first, *others = self.vectors
        return replace(self, vectors=(replace(first, fitted_on=first.fitted_on | keys), *others))

    def trips(self, traces: TraceSet) -> Bool[np.ndarray, " prompt"]:
        return self.score(traces) > self.threshold

    def require_fit(self, provenance: Provenance) -> None:
        if self.provenance:
            fix = "Its threshold would mean nothing here: fit it again, or opt in with transfer=True."
            self.provenance.require_same(provenance, "The monitor", fix, ("chat", "chat_template"))

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        return storage.write_tree(path, "monitor", gate_to_tree(self), overwrite=overwrite)

    def tables(self) -> dict[str, DataFrame]:
        title = (
            f"Monitor {self.vectors[0].name} ({self.vectors[0].details['method']}; "
            f"layer {', '.join(map(str, self.layers))}; {', '.join(self.poolings)}), "
            f"threshold {self.threshold:.3f} for {self.false_positive_rate:.1%} false positives"
        )
        if self.supported_rate > self.false_positive_rate:
            title += f" (too few validation prompts: they support only {self.supported_rate:.1%})"
        return {f"{title}. On test prompts:": table(self.test_rows)}


@dataclass(frozen=True, eq=False)
class Combination(_Combinable):
    mode: Literal["any", "all"]
    gates: tuple[Gate, ...]

    def __post_init__(self) -> None:
        if not self.gates or not all(map(is_gate, self.gates)):
            raise InputError(f"{self.mode}_of takes one or more monitors or functions of the prompt's text.")


Gate = Monitor | Combination | Callable[[str], bool]


def is_gate(thing: object) -> bool:
    return isinstance(thing, Monitor | Combination) or callable(thing)


def any_of(*gates: Gate) -> Combination:
    return Combination("any", gates)


def all_of(*gates: Gate) -> Combination:
    return Combination("all", gates)


def monitors_of(gate: Gate | None) -> list[Monitor]:
    if isinstance(gate, Combination):
        return [monitor for part in gate.gates for monitor in monitors_of(part)]
    return [gate] if isinstance(gate, Monitor) else []


def margins(gate: Gate, activations: Activations, texts: Callable[[], list[str]]) -> Margins:
    """How far above its threshold each prompt is: the gate trips where this is positive."""
    if isinstance(gate, Monitor):
        return gate.score_activations(activations) - gate.threshold
    if isinstance(gate, Combination):
        parts = torch.stack([margins(part, activations, texts) for part in gate.gates])
        return parts.amax(0) if gate.mode == "any" else parts.amin(0)
    return torch.tensor([1.0 if gate(text) else -1.0 for text in texts()])


def describe_gate(gate: Gate) -> Json:
    if isinstance(gate, Monitor):
        place = {"layers": gate.layers, "poolings": gate.poolings, "threshold": gate.threshold}
        return {"monitor": storage.digest([vector.fingerprint for vector in gate.vectors]), **place}
    if isinstance(gate, Combination):
        return {gate.mode: list(map(describe_gate, gate.gates))}
    return {"function": getattr(gate, "__qualname__", type(gate).__name__)}


def gate_to_tree(gate: Gate) -> Json:
    if isinstance(gate, Monitor):
        return {
            **stats.encode_estimates(vars(gate)),
            "vectors": [vector.to_tree() for vector in gate.vectors],
        }
    if isinstance(gate, Combination):
        return {"mode": gate.mode, "gates": list(map(gate_to_tree, gate.gates))}
    raise InputError(
        "A gate that is a Python function cannot be saved. Use a monitor, or rebuild it in code."
    )


def gate_from_tree(tree: Json) -> Monitor | Combination:
    if "gates" in tree:
        return Combination(tree["mode"], tuple(map(gate_from_tree, tree["gates"])))
    return Monitor(
        **{**stats.decode_estimates(tree), "vectors": tuple(map(SteeringVector.from_tree, tree["vectors"]))}
    )


def load_monitor(path: PathLike) -> Monitor:
    monitor = gate_from_tree(storage.read_tree(path, "monitor"))
    assert isinstance(monitor, Monitor)
    return monitor
