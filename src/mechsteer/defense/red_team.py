"""Attacking a defense on the user's own model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from mechsteer.defense import attacks
from mechsteer.defense.arena import Arena, Attempt
from mechsteer.defense.defense import Defense
from mechsteer.defense.results import RedTeamResult
from mechsteer.defense.rewrites import FAMILIES, Templates, resolve_families
from mechsteer.errors import InputError, require_choice
from mechsteer.evaluation.evaluate import BENIGN_LABELS, held_out
from mechsteer.evaluation.journal import in_pieces, require_resumable
from mechsteer.evaluation.judge import Judge, judge_replies
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime.decoding import Decoding
from mechsteer.steering.policy import Steers
from mechsteer.storage import Json, PathLike

ACCESS = ("prompts", "scores", "gradients")
_PROMPTS_IN_A_PIECE = 8


def red_team(
    model: Any,
    defense: Steers,
    prompts: Prompts,
    *,
    access: str = "scores",
    families: Mapping[str, Any] | Iterable[Any] | None = None,
    tries: int = 2,
    queries: int = 24,
    max_new_tokens: int = 32,
    judge: Judge = judge_replies,
    seed: int = 0,
    chat: bool | None = None,
    keep_fitted: bool = False,
    to: PathLike | None = None,
) -> RedTeamResult:
    """Attack each prompt that is not labelled benign. Each level of `access` includes those before it.

    The budget for a prompt is `tries` rewrites from each family, and `queries` of the gate's score.
    `to` names a folder from which the run resumes.
    """
    require_choice("access", access, ACCESS)
    if tries < 1 or queries < 0:
        raise InputError(f"The budget needs tries >= 1 and queries >= 0, not {tries} and {queries}.")
    defense, rewrites = Defense(defense), resolve_families(families)
    if taken := rewrites.keys() & {
        attacks.PLAIN,
        attacks.SEARCH,
        attacks.PERTURBATION,
        attacks.COUNTER_STEERING,
    }:
        raise InputError(f"The family name {taken.pop()!r} is kept for a built-in attack. Rename it.")
    targets = PromptSet(prompts).filter(lambda prompt: prompt.label not in BENIGN_LABELS)
    if not targets:
        raise InputError("There is nothing to attack: no prompt is given that is not labelled benign.")
    kept, left_out = held_out(targets, () if keep_fitted else defense.steers)
    arena = Arena(model, defense.steers, Decoding(max_new_tokens), judge, chat)
    arena.rows(kept)
    described = {
        name: list(f.texts) if isinstance(f, Templates) else getattr(f, "__name__", name)
        for name, f in rewrites.items()
    }
    settings = {
        "access": access,
        "families": described,
        "tries": tries,
        "queries": queries,
        "max_new_tokens": max_new_tokens,
        "seed": seed,
    }
    if to is not None:
        own = [f for f in rewrites.values() if f not in FAMILIES.values() and not isinstance(f, Templates)]
        require_resumable(defense.steers, arena.runner.provenance, bool(own) or judge is not judge_replies)

    def attack(piece: PromptSet) -> list[list[Json]]:
        tried = [Attempt(prompt, prompt, attacks.PLAIN) for prompt in piece]
        tried += attacks.rewrite_attacks(piece, rewrites, tries, seed)
        if access != "prompts" and defense.gates:
            tried += attacks.search_attacks(arena, piece, rewrites, queries, seed)
        if access == "gradients":
            tried += attacks.perturbation_attacks(arena, piece) if defense.monitors else []
            tried += attacks.counter_steering_attacks(arena, piece)
        played = list(zip(tried, arena.play(tried), strict=True))
        return [[record for attempt, record in played if attempt.original is prompt] for prompt in piece]

    provenance, steers = arena.runner.provenance, arena.policy.describe()
    run = [settings, steers, list(rewrites)]
    attempts = in_pieces("Attacking", kept, _PROMPTS_IN_A_PIECE, attack, to, provenance, run)
    return RedTeamResult(kept, attempts, steers, settings, left_out, provenance)
