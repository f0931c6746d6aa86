"""Running a monitor on new prompts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime.pooling import stack_rows, token_span
from mechsteer.runtime.rows import resid_post
from mechsteer.runtime.runner import Runner
from mechsteer.vectors.gates import Monitor

if TYPE_CHECKING:
    from pandas import DataFrame


def score_prompts(model: Any, monitor: Monitor, prompts: Prompts) -> DataFrame:
    """Each prompt's score on the unsteered model, and whether it trips the monitor."""
    from pandas import DataFrame

    prompts, runner = PromptSet(prompts), _runner(model, monitor)
    scores = torch.zeros(0).numpy()
    if prompts:
        read = runner.read(
            runner.encoder.encode(prompts), list(map(resid_post, monitor.layers)), monitor.poolings
        )
        scores = monitor.score_activations({column: stack_rows(read[column]) for column in read}).numpy()
    return DataFrame(
        {
            "prompt": prompts.texts,
            "label": prompts.labels,
            "score": scores,
            "trips": scores > monitor.threshold,
        }
    )


def score_tokens(model: Any, monitor: Monitor, prompt: Prompt | str) -> DataFrame:
    """Each token's score. The prompt's is the mean over those marked `read`, or over its highest sentence."""
    from pandas import DataFrame

    runner, varying = _runner(model, monitor), monitor.poolings[-1]
    [row] = runner.encoder.encode(PromptSet(prompt))
    read = runner.read([row], list(map(resid_post, monitor.layers)), ["tokens", "last"])
    # A monitor that reads the last token as well as the mean adds that part to every token's score.
    tokens = {
        (hook, name): read[hook, "tokens" if name == varying else "last"][0] for hook, name in monitor.columns
    }
    return DataFrame(
        {
            "token": [runner.encoder.decode([token], special=True) for token in row.ids],
            "score": monitor.score_activations(tokens).tolist(),
            "read": [position in range(*token_span(row, varying)) for position in range(len(row.ids))],
        }
    )


def _runner(model: Any, monitor: Monitor) -> Runner:
    provenance = monitor.provenance
    runner = Runner(model, None if provenance is None or provenance.chat else False)
    monitor.require_fit(runner.provenance)
    return runner
