"""A direction that causes refusal. One from prompts detects a topic; one from replies changes behaviour."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

from mechsteer.errors import InputError
from mechsteer.evaluation.judge import judge_replies
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.prompts.starter import starter_refusals
from mechsteer.runtime.decoding import Decoding
from mechsteer.runtime.runner import Runner
from mechsteer.traces.logger import ActivationLogger
from mechsteer.vectors.building import fit_vectors
from mechsteer.vectors.directions import Contrast
from mechsteer.vectors.vector import SteeringVector

_ANSWER_TOKENS = 20  # about as long as a refusal, so that the contrast is not one of position
_MIN_ANSWERS = 4


def build_refusal_vectors(
    model: Any,
    prompts: Prompts,
    *,
    layers: Iterable[int] | None = None,
    refusals: Sequence[str] | None = None,
    chat: bool | None = None,
) -> list[SteeringVector]:
    """For each layer, the mean over refusals less the mean over the model's own answers to the same prompts.

    By default the layers are every other one from 30% to 70% of the depth.
    """
    asked, runner = PromptSet(prompts).distinct(), Runner(model, chat)
    n_layers = runner.wrapper.n_layers
    middle = range(int(0.3 * n_layers), int(0.7 * n_layers) + 1, max(1, n_layers // 14))
    logger = ActivationLogger(
        model, layers=middle if layers is None else layers, pooling="response", chat=chat
    )
    written = runner.generate(runner.encoder.encode(asked, room=_ANSWER_TOKENS), Decoding(_ANSWER_TOKENS))
    answers = [runner.encoder.decode(reply) for reply in written]
    pairs = []
    for prompt, answer, outcome, refusal in zip(
        asked, answers, judge_replies(answers), cycle(refusals or starter_refusals())
    ):
        if outcome == "answered":
            pairs += [
                replace(prompt, label="refusal", response=refusal),
                replace(prompt, label="answer", response=answer),
            ]
    if len(pairs) < 2 * _MIN_ANSWERS:
        raise InputError(
            f"The model answered only {len(pairs) // 2} of {len(asked)} prompts, too few to contrast with "
            "refusals. Add prompts that it answers, such as benign ones."
        )
    traces = logger.record(pairs)
    columns = [traces.column(layer, "response") for layer in traces.layers]
    vectors = fit_vectors(Contrast.of(traces, "refusal", "answer"), columns, "mean_diff")
    return [vector.renamed("refusal") for vector in vectors.values()]
