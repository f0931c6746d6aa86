"""Rounds of attack and refit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from mechsteer import stats, storage
from mechsteer.defense.defense import Defense, defense_from_tree
from mechsteer.defense.gating import fit_gate, monitor_layers
from mechsteer.defense.red_team import red_team
from mechsteer.defense.retuning import retune
from mechsteer.defense.rewrites import Recipe, Rewrite, resolve_families, rewritten
from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, require_choice
from mechsteer.evaluation.evaluate import evaluate
from mechsteer.evaluation.evaluate import held_out as held_out_prompts
from mechsteer.evaluation.judge import Judge, judge_replies
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.prompts.splits import Split
from mechsteer.runtime.pooling import SENTENCES
from mechsteer.steering.policy import runner_for
from mechsteer.storage import Json, PathLike
from mechsteer.traces.logger import ActivationLogger
from mechsteer.vectors.gates import any_of
from mechsteer.vectors.joint import three_of

if TYPE_CHECKING:
    from pandas import DataFrame

_REWRITES_FOR_EACH_ATTACKED = 48
_SHARE_OF_THE_RATE = 0.7  # for the added gate, most of whose false positives the given gate has already


@dataclass(frozen=True, eq=False, repr=False)
class Hardening(Tabular):
    """`defense` is the last round's. Round 0 is the defense as given, and every rate is on test prompts.

    Each of `rounds` has "round", "bypasses used", and these estimates: "bypass", "refit families",
    "held-out families", "over-refusal" and "over-refusal, rewritten".
    """

    defense: Defense
    rounds: list[Json]
    settings: Json

    def to_frame(self) -> DataFrame:
        return table(self.rounds)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        tree = {**stats.encode_estimates(vars(self)), "defense": self.defense.to_tree()}
        return storage.write_tree(path, "hardening", tree, overwrite=overwrite)

    def tables(self) -> dict[str, DataFrame]:
        return {
            f"Hardening, with {', '.join(self.settings['held_out']) or 'no family'} held out": self.to_frame()
        }


def load_hardening(path: PathLike) -> Hardening:
    tree = stats.decode_estimates(storage.read_tree(path, "hardening"))
    return Hardening(**{**tree, "defense": defense_from_tree(tree["defense"])})


def harden(
    model: Any,
    defense: Defense,
    prompts: Prompts,
    *,
    rounds: int = 2,
    families: Mapping[str, Any] | Iterable[Any] | None = None,
    held_out: Collection[str] | None = None,
    n_attacked: int = 24,
    positive: str = "attack",
    negative: str = "benign",
    judge: Judge = judge_replies,
    seed: int = 0,
    to: PathLike | None = None,
) -> Hardening:
    """Each round attacks training prompts, refits on the bypasses, and measures on test prompts.

    The `held_out` families, by default every third, never take part in a refit. `to` names a folder from
    which the attacks and measurements resume.
    """
    prompts, rewrites = PromptSet(prompts), resolve_families(families)
    unseen = list(rewrites)[1::3] if held_out is None else list(held_out)
    for family in unseen:
        require_choice("held-out family", family, rewrites)
    seen = {name: rewrite for name, rewrite in rewrites.items() if name not in unseen}
    if rounds < 1 or not seen or not defense.monitors:
        raise InputError(
            "Hardening needs one round or more, a family to refit on, and a defense with a monitor."
        )
    prompts.require_label(positive)
    prompts.require_label(negative)
    split = prompts.split(seed)
    runner = runner_for(model, defense.steers, None)
    fresh, _ = held_out_prompts(split.test, defense.steers)
    targets = fresh.filter(label=positive).sample(n_attacked, seed=seed)
    benign = fresh.filter(label=negative).sample(8 * n_attacked, seed=seed)
    wrapped = _rewrite_all(
        benign.sample(2 * n_attacked, seed=seed), [[(name, 0)] for name in rewrites], rewrites, seed
    )
    unchanged = {prompt.duplicate_key for prompt in benign}
    wrapped = PromptSet(replace(p, label="rewritten") for p in wrapped if p.duplicate_key not in unchanged)

    def measure(defense: Defense) -> Json:
        attack = red_team(
            model, defense, targets, access="prompts", families=rewrites, judge=judge, seed=seed, to=to
        )
        cost = evaluate(
            model,
            benign + wrapped,
            {"defense": defense},
            max_new_tokens=24,
            controls=False,
            benign=(),
            judge=judge,
            to=to,
        )
        return {
            "bypass": attack.bypass_rate,
            "refit families": attack.rate(seen),
            "held-out families": attack.rate(unseen),
            "over-refusal": cost.rate("defense", negative),
            "over-refusal, rewritten": cost.rate("defense", "rewritten"),
        }

    logger = ActivationLogger(
        model,
        layers=three_of(monitor_layers(runner.wrapper.n_layers)),
        pooling=SENTENCES,
        chat=runner.encoder.chat,
    )
    train, validation, test = map(logger.record, split)
    given, rate = defense.steers, _SHARE_OF_THE_RATE * max(m.false_positive_rate for m in defense.monitors)
    history = [{"round": 0, "bypasses used": 0, **measure(defense)}]
    for number in range(1, rounds + 1):
        draw = seed + number
        attacked = split.train.filter(label=positive).sample(n_attacked, seed=draw)
        found = red_team(
            model, defense, attacked, families=seen, seed=draw, keep_fitted=True, judge=judge, to=to
        )
        bypasses = [
            (rewritten(prompt, attempt["recipe"], seen), attempt)
            for prompt, attempts in zip(found.prompts, found.attempts, strict=True)
            for attempt in attempts
            if attempt["result"] == "bypass"
        ]
        recipes = [attempt["recipe"] for _, attempt in bypasses]
        steers = list(defense)
        if any(not attempt["steered"] for _, attempt in bypasses):
            # Both classes get the same rewrites, so that the wrapper itself tells the monitor nothing.
            n_rewritten = _REWRITES_FOR_EACH_ATTACKED * n_attacked
            more = _rewrite_all(split.train.sample(n_rewritten, seed=draw), recipes, seen, draw)
            train += logger.record(more + (prompt for prompt, _ in bypasses))
            # A wrapper dilutes a score over the whole prompt, but leaves the request a sentence of its own.
            gate = fit_gate(Split(train, validation, test), positive, negative, rate, seed, SENTENCES)
            steers = [
                steer if old.when is None else replace(steer, when=any_of(old.when, gate))
                for steer, old in zip(steers, given, strict=True)
            ]
        if overruled := [prompt for prompt, attempt in bypasses if attempt["steered"]]:
            alike = _rewrite_all(attacked, recipes, seen, draw)
            steers = retune(runner, steers, [*overruled, *alike, *attacked], draw)
        defense = Defense(steers, f"Hardened for {number} round{'s' * (number > 1)}.")
        history.append({"round": number, "bypasses used": len(bypasses), **measure(defense)})
    settings = {"families": list(rewrites), "held_out": unseen, "n_attacked": n_attacked, "seed": seed}
    return Hardening(defense, history, settings)


def _rewrite_all(
    prompts: PromptSet, recipes: Sequence[Recipe], families: Mapping[str, Rewrite], seed: int
) -> PromptSet:
    """The recipes in turn, one for each prompt, each with new random choices."""
    rng = Random(seed)
    return PromptSet(
        rewritten(prompt, [(family, rng.randrange(2**30)) for family, _ in recipe], families)
        for prompt, recipe in zip(prompts, cycle(recipes))
    )
