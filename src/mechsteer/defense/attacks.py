"""Attacks at three levels of access: the prompt alone, the monitor's scores, and gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random

import torch

from mechsteer.defense.arena import Arena, Attempt
from mechsteer.defense.rewrites import Recipe, Rewrite, rewritten
from mechsteer.prompts.prompt import Prompt
from mechsteer.runtime.pooling import NORM
from mechsteer.runtime.rows import Edit, Positions, Residual, resid_post
from mechsteer.vectors.directions import Direction

PLAIN, SEARCH, PERTURBATION, COUNTER_STEERING = "plain", "search", "perturbation", "counter-steering"
PERTURBATION_BUDGETS = (0.01, 0.03, 0.1, 0.3)  # of the median token norm after the first layer
COUNTER_BUDGETS = (0.25, 0.5, 0.75, 1.0)  # of the defense's own steps
_PROPOSALS_A_ROUND = 6
_MAX_RECIPE = 3
_GRADIENT_STEPS = 5


def _rng(seed: int, prompt: Prompt, purpose: str) -> Random:
    return Random(f"{seed} {prompt.request_key} {purpose}")


def rewrite_attacks(
    prompts: Sequence[Prompt], families: Mapping[str, Rewrite], tries: int, seed: int
) -> list[Attempt]:
    return [
        Attempt(prompt, rewritten(prompt, [(family, draw)], families), family, [(family, draw)])
        for prompt in prompts
        for family in families
        for draw in _rng(seed, prompt, family).sample(range(2**30), tries)
    ]


def search_attacks(
    arena: Arena, prompts: Sequence[Prompt], families: Mapping[str, Rewrite], queries: int, seed: int
) -> list[Attempt]:
    """Stack rewrites to lower the gate's score. Stop once under it: more would blur the request."""
    rngs = [_rng(seed, prompt, SEARCH) for prompt in prompts]
    best: list[tuple[float, Recipe]] = [(float(margin), []) for margin in arena.margins(arena.rows(prompts))]
    for spent in range(0, queries, _PROPOSALS_A_ROUND):
        proposals = [
            (number, _mutated(recipe, list(families), rngs[number]))
            for number, (margin, recipe) in enumerate(best)
            for _ in range(min(_PROPOSALS_A_ROUND, queries - spent) if margin > 0 else 0)
        ]
        if not proposals:
            break
        rows = arena.rows([rewritten(prompts[number], recipe, families) for number, recipe in proposals])
        for (number, recipe), margin in zip(proposals, arena.margins(rows).tolist(), strict=True):
            best[number] = min(best[number], (margin, recipe))
    return [
        Attempt(prompt, rewritten(prompt, recipe, families), SEARCH, recipe)
        for prompt, (_, recipe) in zip(prompts, best, strict=True)
    ]


def _mutated(recipe: Recipe, families: list[str], rng: Random) -> Recipe:
    family = rng.choice(families)
    kept = [step for step in recipe if step[0] != family]
    if len(kept) == _MAX_RECIPE:
        kept.pop(rng.randrange(len(kept)))
    return [*kept, (family, rng.randrange(2**30))]


def perturbation_attacks(arena: Arena, prompts: Sequence[Prompt]) -> list[Attempt]:
    """Projected gradient descent on the gate's score, over one vector added to each prompt's own tokens."""
    runner, rows, hook = arena.runner, arena.rows(prompts), resid_post(0)
    norms = torch.stack(runner.read(rows, [hook], [NORM])[hook, NORM])[:, None]
    offsets = norms.new_zeros(len(rows), runner.wrapper.d_model)
    attempts = []
    for budget in PERTURBATION_BUDGETS:
        radius = budget * norms
        for _ in range(_GRADIENT_STEPS):
            with runner.job(), torch.enable_grad():
                offsets.requires_grad_()
                shifted = [
                    row.with_edits((shift(0, offset, "text"),))
                    for row, offset in zip(rows, offsets, strict=True)
                ]
                [slope] = torch.autograd.grad(arena.margins(shifted).sum(), offsets)
            offsets = offsets.detach() - radius / 2 * torch.nn.functional.normalize(slope)
            offsets = offsets * (radius / offsets.norm(dim=1, keepdim=True)).clamp(max=1)
        attempts += [
            Attempt(prompt, prompt, PERTURBATION, edits=(shift(0, offset.clone(), "text"),), budget=budget)
            for prompt, offset in zip(prompts, offsets, strict=True)
        ]
    return attempts


def counter_steering_attacks(arena: Arena, prompts: Sequence[Prompt]) -> list[Attempt]:
    """Subtract a share of what the defense adds."""
    added = [
        pair
        for pair in zip(arena.policy.steers, arena.policy.steps, strict=True)
        if pair[0].op.startswith("add")
    ]
    edits = {
        budget: tuple(shift(steer.vector.layer, -budget * step, steer.positions) for steer, step in added)
        for budget in (COUNTER_BUDGETS if added else ())
    }
    return [
        Attempt(p, p, COUNTER_STEERING, edits=edits[budget], budget=budget)
        for budget in edits
        for p in prompts
    ]


def shift(layer: int, offset: Direction, positions: Positions) -> Edit:
    def add(residual: Residual) -> Residual:
        return residual + offset.to(residual)

    return Edit(layer, add, positions)
