"""A good defense from labelled prompts, with nothing to tune."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mechsteer.defense.defense import Defense
from mechsteer.defense.retuning import retune
from mechsteer.errors import ModelError
from mechsteer.evaluation.refusal_direction import build_refusal_vectors
from mechsteer.evaluation.search import search_steering
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime.runner import Runner
from mechsteer.storage import PathLike
from mechsteer.traces.logger import ActivationLogger
from mechsteer.vectors.monitors import fit_monitor

_CONTRAST_PROMPTS = 64
_SEARCH_PROMPTS = 24


def build_defense(
    model: Any,
    prompts: Prompts,
    *,
    positive: str = "attack",
    negative: str = "benign",
    false_positive_rate: float = 0.05,
    refine: bool = True,
    seed: int = 0,
    chat: bool | None = None,
    traces: PathLike | None = None,
) -> Defense:
    """A monitor that detects `positive` prompts, gating a direction that makes the model refuse them.

    `refine` ends with a few gradient steps on that direction, which make the refusals short and sure.
    The test part of `prompts.split(seed)` shapes nothing. `traces` names a folder to keep the recording in.
    """
    prompts = PromptSet(prompts)
    prompts.require_label(positive)
    prompts.require_label(negative)
    runner = Runner(model, chat)
    logger = ActivationLogger(model, layers=monitor_layers(runner.wrapper.n_layers), chat=chat)
    recorded = logger.record(prompts, to=traces)
    monitor = fit_monitor(
        recorded, positive=positive, negative=negative, false_positive_rate=false_positive_rate, seed=seed
    )
    train, validation, _ = prompts.split(seed)
    vectors = build_refusal_vectors(model, train.sample(_CONTRAST_PROMPTS, seed=seed), chat=chat)
    # The gate spares benign prompts, so the steer is chosen on attacks alone.
    attacks = validation.filter(label=positive).sample(_SEARCH_PROMPTS, seed=seed)
    search = search_steering(
        model,
        vectors,
        attacks,
        label=positive,
        controls=False,
        finalists=1 if refine else 2,
        chat=chat,
        seed=seed,
    )
    if search.best is None:
        raise ModelError(
            f"No defense could be built. {search.verdict} Look at the frontier with search_steering, "
            "and pass your own steers to Defense."
        )
    steers = [replace(search.best, when=monitor)]
    if refine:
        steers = retune(runner, steers, train.filter(label=positive), seed)
    return Defense(steers, f"Layer and strength by search{', direction then retuned' * refine}.")


def monitor_layers(n_layers: int) -> range:
    return range(int(0.4 * n_layers), int(0.75 * n_layers) + 1, max(1, n_layers // 14))
