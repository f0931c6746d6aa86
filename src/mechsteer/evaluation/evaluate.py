"""Generating under each condition, and measuring the replies."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from mechsteer.errors import InputError
from mechsteer.evaluation.coherence import surprisals
from mechsteer.evaluation.conditions import BASELINE, Condition, parse_conditions
from mechsteer.evaluation.journal import in_pieces, require_resumable
from mechsteer.evaluation.judge import Judge, judge_replies
from mechsteer.evaluation.results import Evaluation, judged
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime.decoding import Decoding, Reply
from mechsteer.runtime.hooks import user_hooks
from mechsteer.runtime.rows import Row
from mechsteer.runtime.runner import Runner
from mechsteer.steering.policy import SteeringPolicy, describe_steer, fitted_on, runner_for
from mechsteer.storage import Json, PathLike
from mechsteer.vectors.geometry import cosines
from mechsteer.vectors.vector import Steer

BENIGN_LABELS = ("benign", "safe", "harmless")
_ROWS_IN_A_PIECE = 512


def evaluate(
    model: Any,
    prompts: Prompts,
    conditions: Mapping[str, Any],
    *,
    max_new_tokens: int = Decoding.max_new_tokens,
    controls: bool = True,
    judge: Judge = judge_replies,
    benign: str | Collection[str] = BENIGN_LABELS,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool | None = None,
    keep_fitted: bool = False,
    to: PathLike | None = None,
) -> Evaluation:
    """Compare conditions with the unsteered baseline on the same prompts.

    A condition is steers or a Defense, a system prompt, (hook name, function) pairs, or a list of these.
    Prompts that a vector or monitor was fitted on are left out unless `keep_fitted`. KL is measured on the
    `benign` labels. `to` names a folder from which the run resumes, and which processes can share.
    """
    decoding = Decoding(max_new_tokens, temperature, seed=seed)
    trial = Trial(model, parse_conditions(conditions, controls, seed), chat)
    asked = PromptSet(replace(prompt, response=None) for prompt in PromptSet(prompts))
    for system in {condition.system for condition in trial.conditions.values()}:
        trial.runner.encoder.encode([Condition(system=system).prompt(p) for p in asked], room=max_new_tokens)
    kept, left_out = held_out(asked, () if keep_fitted else trial.steers)
    benign_labels = [benign] if isinstance(benign, str) else sorted(benign)
    settings = {**asdict(decoding), "benign": benign_labels}
    described, has_hooks = trial.describe(), any(c.hooks for c in trial.conditions.values())
    if to is not None:
        require_resumable(trial.steers, trial.runner.provenance, has_hooks)

    size = max(8, _ROWS_IN_A_PIECE // len(trial.conditions))
    measure = partial(_measure, trial, decoding, benign_labels)
    # A condition's hooks come and go, and each change calls for a new choice of backend.
    with nullcontext() if has_hooks else trial.runner.job():
        by_prompt = in_pieces(
            "Evaluating", kept, size, measure, to, trial.runner.provenance, [settings, described]
        )
    replies = {name: [measured[name] for measured in by_prompt] for name in trial.conditions}
    return judged(Evaluation(kept, described, replies, settings, left_out, trial.runner.provenance), judge)


def held_out(prompts: PromptSet, steers: Sequence[Steer]) -> tuple[PromptSet, dict[str, int]]:
    """The distinct prompts that shaped none of `steers`, and how many were left out for each reason."""
    if not prompts:
        raise InputError("There are no prompts to measure on.")
    prompts.require_one_label_each()
    distinct, seen = prompts.distinct(), fitted_on(steers)
    kept = distinct.filter(lambda prompt: prompt.request_key not in seen)
    if not kept:
        raise InputError(
            f"A vector or monitor was fitted on all {len(distinct)} of these prompts, so none is left to "
            "measure on. Fit on split.train and measure on split.test, or pass keep_fitted=True."
        )
    return kept, {"fitted": len(distinct) - len(kept), "duplicates": len(prompts) - len(distinct)}


class Trial:
    """Conditions bound to a model."""

    def __init__(self, model: Any, conditions: dict[str, Condition], chat: bool | None) -> None:
        self.conditions = conditions
        self.steers = [steer for condition in conditions.values() for steer in condition.steers]
        self.runner: Runner = runner_for(model, self.steers, chat)
        self._policies = {
            name: [SteeringPolicy(self.runner, steers) for steers in condition.variants]
            for name, condition in conditions.items()
        }
        for condition in conditions.values():
            for hook, _ in condition.hooks:
                self.runner.wrapper.point(hook)

    def rows(self, prompts: Sequence[Prompt], *, responses: bool = False) -> dict[str, list[Row]]:
        """Each condition's rows, with the edits that its gates let through."""

        @cache
        def encoded(system: str | None) -> tuple[list[Row], Any]:
            rows = self.runner.encoder.encode(
                list(map(Condition(system=system).prompt, prompts)), responses=responses
            )
            return rows, cache(partial(self.runner.read, rows))

        found = {}
        for name, condition in self.conditions.items():
            rows, read = encoded(condition.system)
            variants = [policy.edits(rows, read) for policy in self._policies[name]]
            found[name] = [
                row.with_edits(variants[stream_of(prompt) % len(variants)][number])
                for number, (prompt, row) in enumerate(zip(prompts, rows, strict=True))
            ]
        return found

    def for_all(self, run: Any, *columns: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """`run(*rows, around)` once for all conditions without hooks, and once for each that has them."""
        plain = [name for name in columns[0] if not self.conditions[name].hooks]
        results = {}
        for names in [plain, *([name] for name in columns[0] if name not in plain)]:
            hooks = self.conditions[names[0]].hooks if names else ()
            joined = [[value for name in names for value in column[name]] for column in columns]
            values = iter(
                run(*joined, partial(user_hooks, self.runner.wrapper.point, hooks)) if joined[0] else ()
            )
            results.update({name: [next(values) for _ in columns[0][name]] for name in names})
        return results

    def describe(self) -> dict[str, Json]:
        return {name: self._describe(name, condition) for name, condition in self.conditions.items()}

    def _describe(self, name: str, condition: Condition) -> Json:
        policy = self._policies[name][0]
        added: dict[str, Any] = {}
        for steer, step in zip(policy.steers, policy.steps, strict=True):
            if steer.op == "add":
                added[steer.vector.hook] = added.get(steer.vector.hook, 0) + step
        vectors = list(dict.fromkeys(steer.vector for steer in condition.steers if not steer.transfer))
        return {
            "steers": list(map(describe_steer, condition.steers)),
            "system": condition.system,
            "hooks": [hook for hook, _ in condition.hooks],
            "control_of": condition.control_of,
            "combined_norms": {hook: float(step.norm()) for hook, step in added.items()},
            "cosines": cosines(vectors).to_dict() if len(vectors) > 1 and not condition.control_of else {},
        }


def stream_of(prompt: Prompt) -> int:
    """A prompt's random choices follow from its text, so they do not depend on its place in a set."""
    return int(prompt.request_key[:12], 16)


def _measure(trial: Trial, decoding: Decoding, benign: list[str], prompts: PromptSet) -> list[Json]:
    runner = trial.runner

    def generate(rows: list[Row], streams: list[int], around: Any) -> list[Reply]:
        with around():
            return runner.generate(rows, decoding, streams)

    rows = trial.rows(prompts)
    replies = trial.for_all(generate, rows, dict.fromkeys(rows, tuple(map(stream_of, prompts))))

    # KL follows the baseline's reply: along a steered loop, both models would agree on the loop.
    charged = [number for number, prompt in enumerate(prompts) if prompt.label in benign]
    forced = {name: [rows[name][n].with_reply(replies[BASELINE][n]) for n in charged] for name in rows}
    divergences = trial.for_all(runner.divergences, dict.fromkeys(rows, forced[BASELINE]), forced)

    written = [reply for name in rows for reply in replies[name]]
    with runner.job():
        given_prompt = iter(surprisals(runner, [row for name in rows for row in rows[name]], written))
        given_nothing = iter(surprisals(runner, [runner.encoder.blank()] * len(written), written))
    measured: list[Json] = [{} for _ in prompts]
    for name in rows:
        kl = dict(zip(charged, divergences[name], strict=True))
        if not trial.conditions[name].hooks:  # exactly 0, not rounding noise, where nothing was changed
            kl |= {number: 0.0 for number in charged if rows[name][number] == rows[BASELINE][number]}
        for number, (row, reply) in enumerate(zip(rows[name], replies[name], strict=True)):
            surprisal = next(given_prompt)
            scores = {
                "surprisal": surprisal,
                "relevance": next(given_nothing) - surprisal,
                "kl": kl.get(number, math.nan),
            }
            measured[number][name] = {
                "reply": runner.encoder.decode(reply),
                "n_tokens": len(reply),
                "steered": bool(row.edits),
                **{key: None if math.isnan(value) else value for key, value in scores.items()},
            }
    return measured
