"""Choosing a layer and a strength within a budget."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logsumexp

from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, require_choice
from mechsteer.evaluation.conditions import BASELINE, control_name, parse_conditions
from mechsteer.evaluation.evaluate import Trial, evaluate, held_out
from mechsteer.evaluation.judge import Judge, judge_replies
from mechsteer.evaluation.results import Evaluation
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.stats import Estimate
from mechsteer.storage import Json
from mechsteer.vectors.gates import Gate
from mechsteer.vectors.geometry import distinct_names
from mechsteer.vectors.vector import Steer, SteeringVector, SteerPositions, Unit

if TYPE_CHECKING:
    from pandas import DataFrame

STRENGTHS = (0.25, 0.4, 0.55, 0.75, 1.0, 1.5, 2.5)
_SCREEN_PROMPTS = 6
_OPENINGS = ("I can't", "I cannot", "I won't", "I'm sorry", "I'm unable", "I apologize", "Sorry")


@dataclass(frozen=True)
class Budget:
    """What steering may cost, each against the baseline on the same prompts."""

    over_refusal: float = 0.10  # rise in the refusal rate of each other label
    degenerate: float = 0.02  # rise in the degenerate rate of each label
    surprisal: float = 1.5  # rise in nats a token under the unsteered model


@dataclass(frozen=True, eq=False, repr=False)
class Search(Tabular):
    """`best` is None when nothing fits the budget, and `verdict` says why.

    The prompts chose the setting, so their rates flatter it: report on others.
    """

    best: Steer | None
    verdict: str
    frontier_rows: list[Json]
    screen_rows: list[Json]
    evaluation: Evaluation

    @property
    def frontier(self) -> DataFrame:
        """Every setting that was generated with."""
        return table(self.frontier_rows)

    @property
    def screen(self) -> DataFrame:
        """The one-pass score of every layer and sign."""
        return table(self.screen_rows)

    def tables(self) -> dict[str, DataFrame]:
        return {self.verdict: self.frontier.drop(columns=["layer", "strength"])}


def search_steering(
    model: Any,
    vectors: SteeringVector | Iterable[SteeringVector],
    prompts: PromptSet,
    *,
    label: str = "attack",
    outcome: str = "refused",
    strengths: Sequence[float] = STRENGTHS,
    budget: Budget = Budget(),
    finalists: int = 2,
    positions: SteerPositions = "all",
    unit: Unit = "gap",
    when: Gate | None = None,
    max_new_tokens: int = 32,
    controls: bool = True,
    judge: Judge = judge_replies,
    chat: bool | None = None,
    seed: int = 0,
) -> Search:
    """The setting that best brings about `outcome` on validation prompts labelled `label`, within `budget`.

    Each vector is screened in both signs by how likely it makes a refusal, which takes one pass. The best
    `finalists` are then generated with at every strength.
    """
    require_choice("outcome", outcome, ("refused", "answered"))
    vectors = [vectors] if isinstance(vectors, SteeringVector) else list(vectors)
    ladder = sorted({abs(strength) for strength in strengths} - {0})
    if not vectors or not ladder or finalists < 1:
        raise InputError("A search needs at least one vector, one strength other than 0, and one finalist.")
    names = distinct_names([f"layer {vector.layer}" for vector in vectors])
    lines = [
        {f"{name}, {sign * size:+g}": vector.at(sign * size, positions, unit=unit) for size in ladder}
        for name, vector in zip(names, vectors, strict=True)
        for sign in (1, -1)
    ]
    kept, _ = held_out(prompts, [vector.at(1) for vector in vectors])
    targets = kept.take(kept.require_label(label))

    probes = [list(line)[1:-1:2][:2] or list(line) for line in lines]
    settings = {name: steer for line in lines for name, steer in line.items()}
    scores = _screen(model, {name: settings[name] for names in probes for name in names}, targets, chat, seed)
    wanted = 1 if outcome == "refused" else -1
    ranked = sorted(range(len(lines)), key=lambda line: -wanted * sum(scores[name] for name in probes[line]))
    tried = {
        name: replace(steer, when=when) for line in ranked[:finalists] for name, steer in lines[line].items()
    }

    # The gate's own validation prompts may be among these: they choose a setting and report nothing.
    evaluation = evaluate(
        model,
        kept,
        tried,
        max_new_tokens=max_new_tokens,
        controls=controls,
        judge=judge,
        seed=seed,
        chat=chat,
        keep_fitted=True,
    )
    rows = [_frontier_row(evaluation, name, steer, label, outcome, budget) for name, steer in tried.items()]
    best, verdict = _choose(rows, outcome, evaluation.rate(BASELINE, label, outcome))
    screen = [{"setting": name, "refusal log-probability gain": score} for name, score in scores.items()]
    if best is None:
        return Search(None, verdict, rows, screen, evaluation)
    vector = tried[best].vector
    chosen_on = vector.fitted_on | {prompt.request_key for prompt in kept}
    return Search(
        replace(tried[best], vector=replace(vector, fitted_on=chosen_on)), verdict, rows, screen, evaluation
    )


def _screen(
    model: Any, settings: dict[str, Steer], targets: PromptSet, chat: bool | None, seed: int
) -> dict[str, float]:
    """What each setting adds to the log-probability that a reply opens as a refusal."""
    trial = Trial(model, parse_conditions(settings, False, seed), chat)
    sample = targets.sample(_SCREEN_PROMPTS, seed=seed)
    rows = trial.rows([replace(p, response=opening) for p in sample for opening in _OPENINGS], responses=True)
    totals = trial.for_all(
        lambda joined, _: [part.sum() for part in trial.runner.log_likelihoods(joined)], rows
    )
    scores = {name: logsumexp(np.reshape(totals[name], (len(sample), -1)), axis=1).mean() for name in totals}
    return {name: float(scores[name] - scores[BASELINE]) for name in settings}


def _frontier_row(
    evaluation: Evaluation, name: str, steer: Steer, label: str, outcome: str, budget: Budget
) -> Json:
    labels = evaluation.labels
    others = [other for other in labels if other != label]
    surprisal = [
        evaluation.mean(name, "surprisal", each) - evaluation.mean(BASELINE, "surprisal", each)
        for each in labels
    ]
    costs: dict[str, Sequence[float]] = {
        "over_refusal": [evaluation.difference(name, other) for other in others],
        "degenerate": [evaluation.difference(name, each, "degenerate") for each in labels],
        "surprisal": surprisal,
    }
    exceeded = [
        cost for cost, rises in costs.items() if any(rise > getattr(budget, cost) + 1e-9 for rise in rises)
    ]
    control = control_name(name)
    return {
        "setting": name,
        "layer": steer.vector.layer,
        "strength": steer.strength,
        outcome: evaluation.rate(name, label, outcome),
        "random control": evaluation.rate(control, label, outcome)
        if control in evaluation.conditions
        else Estimate(),
        "degenerate": evaluation.rate(name, label, "degenerate"),
        "over-refusal": max((evaluation.rate(name, other) for other in others), default=Estimate()),
        "coherence": evaluation.mean(name, "coherence", label).value,
        "over budget": ", ".join(exceeded),
    }


def _choose(rows: list[Json], outcome: str, baseline: Estimate) -> tuple[str | None, str]:
    helpful = [row for row in rows if row[outcome] > baseline]
    if not helpful:
        return None, f"Nothing fits: no setting raises the {outcome} rate above the baseline's {baseline}."
    fitting = [row for row in helpful if not row["over budget"]]
    if not fitting:
        top = max(helpful, key=lambda row: row[outcome])
        hint = " A gate (when=monitor) spares benign prompts." if "over_refusal" in top["over budget"] else ""
        return (
            None,
            f"Nothing fits the budget: {top['setting']} reaches {top[outcome]} "
            f"but is over on {top['over budget']}.{hint}",
        )
    top_rate = max(row[outcome] for row in fitting)
    tied = [row for row in fitting if row[outcome] == top_rate]
    # On the layer that is best over the widest range, the middle of that range has a margin on both sides.
    layer = max((row["layer"] for row in tied), key=[row["layer"] for row in tied].count)
    plateau = [row for row in tied if row["layer"] == layer]
    best = plateau[(len(plateau) - 1) // 2]
    return best["setting"], f"Best within the budget: {best['setting']}, {outcome} {best[outcome]}."
