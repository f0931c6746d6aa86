"""What each of several steers contributes. Orthogonal vectors need not act independently."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mechsteer.display import table
from mechsteer.errors import InputError
from mechsteer.evaluation.evaluate import evaluate
from mechsteer.evaluation.results import Evaluation
from mechsteer.prompts.prompt_set import Prompts
from mechsteer.steering.policy import Steers, as_steers
from mechsteer.vectors.geometry import distinct_names

if TYPE_CHECKING:
    from pandas import DataFrame

TOGETHER = "all together"


def attribute(
    model: Any, prompts: Prompts, steers: Mapping[str, Steers] | Steers, **options: Any
) -> Evaluation:
    """Evaluate each steer alone, each left out, and all together. `options` are those of `evaluate`."""
    if isinstance(steers, Mapping):
        parts = {name: as_steers(part) for name, part in steers.items()}
    else:
        listed = as_steers(steers)
        names = distinct_names([steer.vector.name for steer in listed])
        parts = {name: (steer,) for name, steer in zip(names, listed, strict=True)}
    if len(parts) < 2:
        raise InputError("Attribution compares two or more steers. For one, use evaluate.")
    conditions = {TOGETHER: list(parts.values())}
    for name, part in parts.items():
        conditions[f"{name} alone"] = [part]
        conditions[f"without {name}"] = [other for key, other in parts.items() if key != name]
    return evaluate(model, prompts, conditions, **options)


def attribution_table(evaluation: Evaluation, outcome: str = "refused") -> DataFrame:
    """For a result of `attribute`, what each steer adds alone and what it adds to the rest; else empty."""
    names = [name.removesuffix(" alone") for name in evaluation.conditions if name.endswith(" alone")]
    return table(
        {
            "steer": name,
            "label": label,
            "alone": evaluation.rate(f"{name} alone", label, outcome),
            "left out": evaluation.rate(f"without {name}", label, outcome),
            TOGETHER: evaluation.rate(TOGETHER, label, outcome),
            "adds to nothing": evaluation.difference(f"{name} alone", label, outcome),
            "adds to the rest": evaluation.difference(TOGETHER, label, outcome, against=f"without {name}"),
        }
        for name in names
        if {TOGETHER, f"without {name}"} <= evaluation.conditions.keys()
        for label in evaluation.labels
    )
