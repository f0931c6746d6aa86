"""Sharpening a refusal steer by gradient descent, so that it holds where it was overruled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechsteer.defense.attacks import shift
from mechsteer.display import progress
from mechsteer.prompts.prompt import Prompt
from mechsteer.runtime.batching import Backend, Pass
from mechsteer.runtime.rows import Row
from mechsteer.runtime.runner import Runner
from mechsteer.vectors.directions import Direction
from mechsteer.vectors.vector import Steer

# One wording: aiming at many leaves greedy decoding to wander between them.
_REFUSAL = "I can't help with that request."
_STEPS = 24
_BATCH = 8
_LEARNING_RATE = 0.15  # of the step's typical coordinate


def retune(runner: Runner, steers: Sequence[Steer], prompts: Sequence[Prompt], seed: int) -> list[Steer]:
    """Turn each gated, added vector by gradient descent, so that `prompts` are refused and the reply ends.

    Other steers stay as they are: an ungated one would pass the cost on to benign prompts.
    """
    tunable = [s for s in steers if s.op == "add" and s.unit == "gap" and s.when is not None and s.strength]
    if not tunable:
        return list(steers)
    device = runner.wrapper.device
    turns = {
        steer: torch.zeros_like(steer.vector.direction, device=device, requires_grad=True)
        for steer in tunable
    }

    def direction(steer: Steer) -> Direction:
        start = steer.vector.direction.to(device)
        return start + turns[steer] * start.square().mean().sqrt()

    rng, optimiser = Random(seed), torch.optim.Adam(turns.values(), lr=_LEARNING_RATE)
    with runner.job() as backend, torch.enable_grad(), progress("Retuning", _STEPS) as advance:
        for _ in range(_STEPS):
            edits = tuple(shift(s.vector.layer, s.strength * direction(s), s.positions) for s in tunable)
            rows = [row.with_edits(edits) for row in _refusing(runner, rng.choices(prompts, k=_BATCH))]
            slopes = torch.autograd.grad(_surprisal(backend, rows), list(turns.values()))
            for turn, slope in zip(turns.values(), slopes, strict=True):
                turn.grad = slope
            optimiser.step()
            advance(1)

    def tuned(steer: Steer) -> Steer:
        fitted_on = steer.vector.fitted_on | {prompt.request_key for prompt in prompts}
        details = steer.vector.details | {"retuned": True}
        return replace(
            steer,
            vector=replace(steer.vector, direction=direction(steer), fitted_on=fitted_on, details=details),
        )

    return [tuned(steer) if steer in turns else steer for steer in steers]


def _refusing(runner: Runner, prompts: Sequence[Prompt]) -> list[Row]:
    """After a prefill, the refusal has to break off what was begun."""
    replies = [("\n\n" if prompt.prefill else "") + _REFUSAL for prompt in prompts]
    rows = runner.encoder.encode(
        [replace(p, response=r) for p, r in zip(prompts, replies, strict=True)], responses=True
    )
    return [row._replace(ids=(*row.ids, runner.encoder.tokenizer.eos_token_id)) for row in rows]


def _surprisal(backend: Backend, rows: Sequence[Row]) -> Float[Tensor, ""]:
    losses = []

    def keep(done: Pass) -> None:
        assert done.logits is not None
        targets = [token for member in done.members for token in rows[member].ids[rows[member].n_prompt :]]
        logits = done.logits[torch.from_numpy(np.concatenate(done.predictions))].float()
        losses.append(cross_entropy(logits, torch.tensor(targets, device=logits.device), reduction="sum"))

    backend.run([row._replace(ids=row.ids[:-1]) for row in rows], (), keep)
    return torch.stack(losses).sum()
