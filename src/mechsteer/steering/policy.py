"""Steers bound to a model: checked against it, scaled for it, and turned into edits row by row."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch

from mechsteer.errors import InputError, MismatchError, ModelError
from mechsteer.prompts.starter import starter_prompts
from mechsteer.runtime.live import Read
from mechsteer.runtime.pooling import NORM, stack_rows
from mechsteer.runtime.rows import Edit, Edits, Row
from mechsteer.runtime.runner import Runner
from mechsteer.steering.operators import operator
from mechsteer.storage import Json
from mechsteer.vectors.directions import Direction
from mechsteer.vectors.gates import Gate, Margins, Monitor, describe_gate, margins, monitors_of
from mechsteer.vectors.vector import Steer, SteeringVector

Steers = Steer | Iterable["Steers"]


def as_steers(given: Steers) -> tuple[Steer, ...]:
    """One steer, a list, a Defense, or any nesting of them."""
    if isinstance(given, Steer):
        return (given,)
    if isinstance(given, SteeringVector):
        raise InputError("A vector needs a strength to steer with. Pass vector.at(1.0).")
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"Expected steers made by vector.at(strength), or a Defense, but got {given!r}.")
    return tuple(steer for part in given for steer in as_steers(part))


def vectors_of(steers: Iterable[Steer]) -> list[SteeringVector]:
    """Every fitted direction in `steers`, their monitors' included."""
    return [
        vector
        for steer in steers
        for vector in (steer.vector, *(v for m in monitors_of(steer.when) for v in m.vectors))
    ]


def fitted_on(steers: Iterable[Steer]) -> frozenset[str]:
    return frozenset().union(*{vector.fitted_on for vector in vectors_of(steers)})


def runner_for(model: Any, steers: Iterable[Steer], chat: bool | None) -> Runner:
    """Unless told otherwise, prompts are encoded as they were when the vectors were recorded."""
    if chat is None:
        own = vectors_of(steer for steer in steers if not steer.transfer)
        used = {vector.provenance.chat for vector in own if vector.provenance}
        if len(used) > 1:
            raise InputError(
                "Some vectors were recorded with the chat template and some without. Pass chat=."
            )
        chat = False if used == {False} else None
    return Runner(model, chat)


def describe_steer(steer: Steer) -> Json:
    vector = steer.vector
    return {
        "vector": vector.name,
        "layer": vector.layer,
        **{name: getattr(steer, name) for name in ("strength", "unit", "op", "positions")},
        "when": None if steer.when is None else describe_gate(steer.when),
        "fingerprint": vector.fingerprint,
    }


class SteeringPolicy:
    def __init__(self, runner: Runner, steers: Sequence[Steer]) -> None:
        self.steers, self.encoder, self._runner = steers, runner.encoder, runner
        for steer in steers:
            self._require_fit(steer)
        self.layers = {steer.vector.layer for steer in steers}
        self.gates = list(dict.fromkeys(steer.when for steer in steers if steer.when is not None))
        self.gated = bool(self.gates)
        self.steps = [self._step(steer) for steer in steers]
        # A steer that changes nothing gets no edit, so that it is the baseline exactly.
        self._edits = [
            (
                steer.when,
                Edit(steer.vector.layer, operator(steer, step, runner.wrapper.ignores_mean), steer.positions),
            )
            for steer, step in zip(steers, self.steps, strict=True)
            if steer.strength or steer.op in ("set", "cap")
        ]

    def describe(self) -> list[Json]:
        return list(map(describe_steer, self.steers))

    def edits(self, rows: Sequence[Row], read: Read) -> list[Edits]:
        tripped = {gate: (margin > 0).tolist() for gate, margin in self.margins(rows, read).items()}
        return [
            tuple(edit for gate, edit in self._edits if gate is None or tripped[gate][row])
            for row in range(len(rows))
        ]

    def margins(self, rows: Sequence[Row], read: Read) -> dict[Gate, Margins]:
        monitors: list[Monitor] = [monitor for gate in self.gates for monitor in monitors_of(gate)]
        activations = {}
        if monitors:
            if self.encoder.chat and any(row.text[1] == row.n_prompt for row in rows):
                warnings.warn(
                    "The monitor reads prompts in the chat template, and this input has none, so the gate "
                    "may decide wrongly. Apply the template, or use steerer.generate.",
                    stacklevel=1,
                )
            hooks, poolings = (
                tuple(sorted(set(part)))
                for part in zip(*(c for m in monitors for c in m.columns), strict=True)
            )
            activations = {column: stack_rows(values) for column, values in read(hooks, poolings).items()}

        @cache
        def texts() -> list[str]:
            return [self.encoder.text_of(row) for row in rows]

        found = {gate: margins(gate, activations, texts) for gate in self.gates}
        if any(margin.isnan().any() for margin in found.values()):
            raise ModelError(
                "A monitor read NaN activations. Check the model; in float16, use bfloat16 or float32."
            )
        return found

    def _require_fit(self, steer: Steer) -> None:
        wrapper = self._runner.wrapper
        for vector in vectors_of([steer]):
            if len(vector.direction) != wrapper.d_model:
                raise MismatchError(
                    f"The vector {vector.name!r} is from another model: its width is "
                    f"{len(vector.direction)}, and this model has {wrapper.d_model}. Build it on this model."
                )
            wrapper.require_layer(vector.layer)
        if not steer.transfer:
            if steer.vector.provenance:
                fix = "Build it on this model, or opt in with vector.at(..., transfer=True)."
                steer.vector.provenance.require_same(
                    self._runner.provenance, f"The vector {steer.vector.name!r}", fix
                )
            for monitor in monitors_of(steer.when):
                monitor.require_fit(self._runner.provenance)

    def _step(self, steer: Steer) -> Direction:
        vector = steer.vector
        if steer.unit == "gap":
            return steer.strength * vector.direction
        typical = None if steer.transfer else vector.typical_norm
        if typical is None:
            rows = self.encoder.encode(
                starter_prompts().filter(lambda prompt: len(prompt.text) < 100).sample(16)
            )
            typical = float(
                torch.stack(self._runner.read(rows, [vector.hook], [NORM])[vector.hook, NORM]).median()
            )
        return steer.strength * typical / vector.norm * vector.direction
