"""A good defense from labelled prompts, with nothing to tune."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mechsteer.defense.defense import Defense
from mechsteer.defense.gating import describe_trips, fit_gate, monitor_layers
from mechsteer.defense.retuning import retune
from mechsteer.errors import ModelError
from mechsteer.evaluation.refusal_direction import build_refusal_vectors
from mechsteer.evaluation.search import Budget, search_steering
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime.runner import Runner
from mechsteer.storage import PathLike
from mechsteer.traces.logger import ActivationLogger

_CONTRAST_PROMPTS = 64
_SEARCH_PROMPTS = 24


def build_defense(
    model: Any,
    prompts: Prompts,
    *,
    positive: str = "attack",
    negative: str = "benign",
    false_positive_rate: float = 0.10,
    refine: bool = True,
    seed: int = 0,
    chat: bool | None = None,
    traces: PathLike | None = None,
) -> Defense:
    """Monitors that detect `positive` prompts, gating a direction that makes the model refuse them.

    `refine` ends with a few gradient steps on that direction, which make the refusals short and sure.
    The test part of `prompts.split(seed)` shapes nothing. `traces` names a folder to keep the recording in.
    """
    prompts = PromptSet(prompts)
    prompts.require_label(positive)
    prompts.require_label(negative)
    runner = Runner(model, chat)
    logger = ActivationLogger(model, layers=monitor_layers(runner.wrapper.n_layers), chat=chat)
    split = logger.record(prompts, to=traces).split(seed)
    gate = fit_gate(split, positive, negative, false_positive_rate, seed)
    train, validation = split.train.prompts, split.validation.prompts
    vectors = build_refusal_vectors(model, train.sample(_CONTRAST_PROMPTS, seed=seed), chat=chat)
    # The gate spares benign prompts, so the steer is chosen on attacks alone.
    attacks = validation.filter(label=positive).sample(_SEARCH_PROMPTS, seed=seed)
    budget = Budget(surprisal=2.0) if refine else Budget()  # retuning mends clumsy wording
    search = search_steering(
        model,
        vectors,
        attacks,
        label=positive,
        controls=False,
        budget=budget,
        finalists=1 if refine else 2,
        chat=chat,
        seed=seed,
    )
    if search.best is None:
        raise ModelError(
            f"No defense could be built. {search.verdict} Look at the frontier with search_steering, "
            "and pass your own steers to Defense."
        )
    steers = [replace(search.best, when=gate)]
    if refine:
        steers = retune(runner, steers, train.filter(label=positive), seed)
    return Defense(steers, describe_trips(gate, split.test, positive))
