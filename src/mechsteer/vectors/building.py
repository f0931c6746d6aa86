"""From labelled traces to steering vectors."""

from __future__ import annotations

from collections import Counter

from mechsteer.errors import InputError, require_choice
from mechsteer.runtime.pooling import NORM
from mechsteer.runtime.rows import layer_of
from mechsteer.traces.trace_set import Column, TraceSet
from mechsteer.vectors.directions import METHODS, Contrast, fit_direction
from mechsteer.vectors.vector import SteeringVector


def build_steering_vector(
    traces: TraceSet,
    *,
    positive: str,
    negative: str,
    layer: int,
    pooling: str = "last",
    method: str = "mean_diff",
) -> SteeringVector:
    """The direction from the negative class to the positive, fitted on exactly these traces."""
    column = traces.column(layer, pooling)
    return fit_vectors(Contrast.of(traces, positive, negative), [column], method)[column]


def build_category_vectors(
    traces: TraceSet,
    *,
    positive: str,
    negative: str,
    layer: int,
    pooling: str = "last",
    method: str = "mean_diff",
) -> dict[str, SteeringVector]:
    """One vector for each category of the positive class, against the whole negative class."""
    categories = sorted(
        {prompt.category for prompt in traces.prompts if prompt.label == positive and prompt.category}
    )
    if not categories:
        raise InputError(f"No prompt labelled {positive!r} has a category. Give them categories.")

    def build(category: str) -> SteeringVector:
        chosen = traces.filter(lambda prompt: prompt.label == negative or prompt.category == category)
        return build_steering_vector(
            chosen, positive=positive, negative=negative, layer=layer, pooling=pooling, method=method
        ).renamed(category)

    return {category: build(category) for category in categories}


def fit_vectors(
    contrast: Contrast, columns: list[Column], method: str, *, skip_zero: bool = False
) -> dict[Column, SteeringVector]:
    require_choice("method", method, METHODS)
    traces, means = contrast.traces, contrast.means(columns)
    fitted_on = frozenset(prompt.request_key for prompt in traces.prompts)
    counts = Counter(traces.prompts.distinct().labels)
    norms = {hook: float(traces.activations(hook, NORM).median()) for hook in {hook for hook, _ in columns}}
    vectors = {}
    for column in columns:
        direction, layer = fit_direction(contrast, column, method, means[column]), layer_of(column[0])
        if layer is None or (skip_zero and not direction.any()):
            continue
        details = {
            "positive": contrast.positive,
            "negative": contrast.negative,
            "n_positive": counts[contrast.positive],
            "n_negative": counts[contrast.negative],
            "pooling": column[1],
            "method": method,
            "from_steered_traces": bool(traces.steering),
        }
        name, origin = f"{contrast.positive}-{contrast.negative}", means[column][1].float()
        vectors[column] = SteeringVector(
            direction, layer, name, origin, norms[column[0]], traces.provenance, fitted_on, details
        )
    return vectors
