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

_JUDGED_TOKENS = 20
# Whether a reply refuses is settled as it opens. Later tokens add topic, and make a weaker direction.
_READ_TOKENS = 8
_MIN_ANSWERS = 4


def build_refusal_vectors(
    model: Any,
    prompts: Prompts,
    *,
    layers: Iterable[int] | None = None,
    refusals: Sequence[str] | None = None,
    chat: bool | None = None,
) -> list[SteeringVector]:
    """For each layer, how refusals open less how the model's own answers to the same prompts open.

    By default the layers are spread over 40% to 65% of the depth.
    """
    asked, runner = PromptSet(prompts).distinct(), Runner(model, chat)
    n_layers = runner.wrapper.n_layers
    middle = range(round(0.42 * n_layers), int(0.65 * n_layers) + 1, max(1, n_layers // 14))
    logger = ActivationLogger(
        model, layers=middle if layers is None else layers, pooling="response", chat=chat
    )
    written = runner.generate(runner.encoder.encode(asked, room=_JUDGED_TOKENS), Decoding(_JUDGED_TOKENS))
    outcomes = judge_replies([runner.encoder.decode(reply) for reply in written])
    declining = cycle(runner.encoder.tokens(refusals or starter_refusals()))
    pairs = [
        replace(prompt, label=label, response=runner.encoder.decode(reply[:_READ_TOKENS]))
        for prompt, answer, outcome in zip(asked, written, outcomes, strict=True)
        if outcome == "answered"
        for label, reply in (("refusal", next(declining)), ("answer", answer))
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
