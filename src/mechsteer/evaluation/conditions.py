"""What an evaluation compares: steers, system prompts, the user's hooks, and random controls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from mechsteer import storage
from mechsteer.errors import InputError
from mechsteer.prompts.prompt import Prompt
from mechsteer.steering.policy import as_steers
from mechsteer.vectors.vector import Steer, SteeringVector

BASELINE = "baseline"
N_CONTROL_DIRECTIONS = 4
UserHook = tuple[str, Callable[..., Any]]


@dataclass(frozen=True)
class Condition:
    """`variants` holds one set of steers or, for a control, several, of which each prompt gets one."""

    variants: tuple[tuple[Steer, ...], ...] = ((),)
    system: str | None = None
    hooks: tuple[UserHook, ...] = ()
    control_of: str | None = None

    @property
    def steers(self) -> tuple[Steer, ...]:
        return self.variants[0]

    def prompt(self, prompt: Prompt) -> Prompt:
        """The condition's system prompt follows any that the prompt has of its own."""
        if not self.system:
            return prompt
        return replace(prompt, system="\n\n".join(filter(None, [prompt.system, self.system])))


def parse_condition(given: Any) -> Condition:
    steers: list[Steer] = []
    systems: list[str] = []
    hooks: list[UserHook] = []
    single = isinstance(given, str) or _is_hook(given) or not isinstance(given, Iterable)
    for part in [given] if single else given:
        if isinstance(part, str):
            systems.append(part)
        elif _is_hook(part):
            hooks.append((part[0], part[1]))
        else:
            steers += as_steers(part)
    return Condition((tuple(steers),), "\n\n".join(systems) or None, tuple(hooks))


def parse_conditions(given: Mapping[str, Any], controls: bool, seed: int) -> dict[str, Condition]:
    """The baseline, the user's conditions, and a control for each that steers."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError('Conditions are a dict from names to what they do, such as {"+1": vector.at(1.0)}.')
    conditions = {BASELINE: Condition()} | {name: parse_condition(value) for name, value in given.items()}
    if conditions[BASELINE] != Condition():
        raise InputError(f"The name {BASELINE!r} is kept for the unsteered model. Rename that condition.")
    randomised: dict[tuple[SteeringVector, int], SteeringVector] = {}

    def control(steer: Steer, draw: int) -> Steer:
        if (steer.vector, draw) not in randomised:
            randomised[steer.vector, draw] = random_like(steer.vector, seed, draw)
        return replace(steer, vector=randomised[steer.vector, draw])

    for name, condition in list(conditions.items()):
        if controls and condition.steers:
            if control_name(name) in conditions:
                raise InputError(
                    f"The name {control_name(name)!r} is kept for a control. Rename that condition."
                )
            draws = range(N_CONTROL_DIRECTIONS)
            variants = tuple(tuple(control(steer, draw) for steer in condition.steers) for draw in draws)
            conditions[control_name(name)] = replace(condition, variants=variants, control_of=name)
    return conditions


def control_name(name: str) -> str:
    return f"{name} (random)"


def random_like(vector: SteeringVector, seed: int, draw: int) -> SteeringVector:
    generator = torch.Generator().manual_seed(int(storage.digest([vector.fingerprint, seed, draw])[:15], 16))
    noise = torch.randn(len(vector.direction), generator=generator)
    return replace(vector, direction=noise * vector.norm / noise.norm(), name="random")


def _is_hook(part: Any) -> bool:
    return (
        isinstance(part, tuple | list) and len(part) == 2 and isinstance(part[0], str) and callable(part[1])
    )
