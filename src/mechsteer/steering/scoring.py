"""Running a monitor on new prompts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime.pooling import token_span
from mechsteer.runtime.runner import Runner
from mechsteer.vectors.gates import Monitor

if TYPE_CHECKING:
    from pandas import DataFrame


def score_prompts(model: Any, monitor: Monitor, prompts: Prompts) -> DataFrame:
    """Each prompt's score on the unsteered model, and whether it trips the monitor."""
    from pandas import DataFrame

    prompts, runner = PromptSet(prompts), _runner(model, monitor)
    read = (
        runner.read(runner.encoder.encode(prompts), [monitor.vector.hook], [monitor.pooling])
        if prompts
        else {}
    )
    scores = (
        monitor.score_activations(torch.stack(read[monitor.column])).cpu().numpy()
        if read
        else torch.zeros(0).numpy()
    )
    return DataFrame(
        {
            "prompt": prompts.texts,
            "label": prompts.labels,
            "score": scores,
            "trips": scores > monitor.threshold,
        }
    )


def score_tokens(model: Any, monitor: Monitor, prompt: Prompt | str) -> DataFrame:
    """Each token's score. The prompt's score is the mean over the tokens marked `read`."""
    from pandas import DataFrame

    runner, hook = _runner(model, monitor), monitor.vector.hook
    [row] = runner.encoder.encode(PromptSet(prompt))
    [tokens] = runner.read([row], [hook], ["tokens"])[hook, "tokens"]
    return DataFrame(
        {
            "token": [runner.encoder.decode([token], special=True) for token in row.ids],
            "score": monitor.score_activations(tokens).tolist(),
            "read": [
                position in range(*token_span(row, monitor.pooling)) for position in range(len(row.ids))
            ],
        }
    )


def _runner(model: Any, monitor: Monitor) -> Runner:
    provenance = monitor.vector.provenance
    runner = Runner(model, None if provenance is None or provenance.chat else False)
    monitor.require_fit(runner.provenance)
    return runner
