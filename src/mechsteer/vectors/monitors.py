"""Fitting a monitor whose threshold holds a stated false-positive rate."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mechsteer import stats
from mechsteer.errors import InputError, require_choice
from mechsteer.prompts.splits import Split
from mechsteer.runtime.pooling import SENTENCES
from mechsteer.storage import Json
from mechsteer.traces.trace_set import Column, TraceSet
from mechsteer.vectors.building import fit_vectors
from mechsteer.vectors.directions import METHODS, Contrast, project
from mechsteer.vectors.gates import Monitor
from mechsteer.vectors.holdout import candidate_columns, fit_candidates, hold_out, split_contrast
from mechsteer.vectors.joint import JOINT, fit_joint
from mechsteer.vectors.vector import SteeringVector


def fit_monitor(
    traces: TraceSet | Split[TraceSet],
    *,
    positive: str,
    negative: str,
    false_positive_rate: float = 0.05,
    layer: int | Iterable[int] | None = None,
    pooling: str | None = None,
    method: str | Iterable[str] = ("lda", "logistic", JOINT),
    seed: int = 0,
) -> Monitor:
    """Fit on the training part of `traces.split(seed)`, set the threshold on validation, report on test.

    The rate is held for each category of the negative class. Whatever is left open is chosen on a quarter
    of the training prompts. The method "joint" reads up to three layers, with every pooling, at once.
    With pooling="sentences" it is the only method, and a prompt scores as its highest sentence.
    """
    if not 0 < false_positive_rate < 1:
        raise InputError(f"A false-positive rate lies between 0 and 1, and {false_positive_rate} does not.")
    methods = [JOINT] if pooling == SENTENCES else [method] if isinstance(method, str) else list(method)
    for name in methods or [""]:
        require_choice("method", name, (*METHODS, JOINT))
    split, traces = traces, traces if isinstance(traces, TraceSet) else traces.train
    poolings = [pooling] if pooling else [name for name in traces.poolings if name in ("mean", "last")]
    if not poolings or not set(poolings) <= {"mean", "last", SENTENCES}:
        raise InputError("A monitor reads the prompt, so it needs traces with 'mean' or 'last' pooling.")
    if traces.steering:
        raise InputError(
            "A gate reads unsteered activations, and these traces are steered. Record them plain."
        )
    columns = candidate_columns(
        traces, layer if layer is None or isinstance(layer, Iterable) else [layer], poolings
    )
    train, validation, test = split_contrast(split, positive, negative, seed)
    negatives = {name: rows for (label, name), rows in _categories(validation).items() if label == negative}
    wanted = {
        prompt.category or ""
        for part in (train, validation, test)
        for prompt in part.traces.prompts.filter(label=negative)
    }
    counts = {
        name: len({validation.groups[row] for row in negatives.get(name, ())}) for name in sorted(wanted)
    }
    scarcest = min(counts, key=counts.__getitem__)
    supported = 1 / (counts[scarcest] + 1)
    if supported > false_positive_rate:
        warnings.warn(
            f"Too few prompts to support a false-positive rate of {false_positive_rate:.1%}: "
            f"{scarcest or negative!r} has {counts[scarcest]} in validation, which supports {supported:.1%}. "
            f"Give it about {5 * math.ceil(1 / false_positive_rate)} prompts in all.",
            stacklevel=2,
        )

    # Every vector is fitted on the same prompts, so the first one remembers them.
    first, *others = _fit(train, *_choose(train, methods, columns, seed))
    vectors = (first, *(replace(vector, fitted_on=frozenset()) for vector in others))
    calibrated_on = frozenset(prompt.request_key for prompt in validation.traces.prompts)
    monitor = Monitor(vectors, math.nan, false_positive_rate, supported, []).also_fitted_on(calibrated_on)
    scores = monitor.score(validation.traces)
    threshold = max(threshold_for(scores[rows], false_positive_rate) for rows in negatives.values())
    monitor = replace(monitor, threshold=threshold)
    return replace(monitor, test_rows=_test_rows(monitor, test))


def _choose(
    train: Contrast, methods: list[str], columns: list[Column], seed: int
) -> tuple[str, list[Column]]:
    """Choose within the training prompts.

    The winner's negatives score low by luck, so a threshold set on them can flag twice the stated rate.
    """
    if len(methods) == 1 and (len(columns) == 1 or methods == [JOINT]):
        return methods[0], columns
    fit, held_out = hold_out(train, seed)
    candidates = []
    for method in methods:
        if method == JOINT:
            joint = Monitor(_fit(fit, method, columns), math.nan, math.nan, math.nan, [])
            candidates.append((method, columns, joint.score(held_out.traces)))
        else:
            axes = {column: vector.axis for column, vector in fit_candidates(fit, columns, method).items()}
            candidates += [
                (method, [column], scores) for column, scores in project(held_out.traces, axes).items()
            ]

    def merit(candidate: tuple[str, list[Column], stats.Values]) -> tuple[float, float]:
        # Reading more places holds up better on other authors' prompts, so it must be clearly beaten.
        area = stats.auc(candidate[2], held_out.is_positive)
        return area.high if candidate[0] == JOINT else area, stats.effect_size(
            candidate[2], held_out.is_positive
        )

    return max(candidates, key=merit)[:2]


def _fit(train: Contrast, method: str, columns: list[Column]) -> tuple[SteeringVector, ...]:
    if method == JOINT:
        return fit_joint(train, columns)
    return tuple(
        replace(vector, direction=vector.axis) for vector in fit_vectors(train, columns, method).values()
    )


def threshold_for(negative_scores: stats.Values, false_positive_rate: float) -> float:
    """The conformal quantile: a new negative exceeds it with at most that chance, given enough scores."""
    rank = math.ceil((len(negative_scores) + 1) * (1 - false_positive_rate) - 1e-9)
    # The slack keeps the prompt that sets the threshold from tripping it on rounding.
    return float(np.sort(negative_scores)[min(rank, len(negative_scores)) - 1]) + 1e-4


def _categories(contrast: Contrast) -> dict[tuple[str, str], list[int]]:
    rows: dict[tuple[str, str], list[int]] = {}
    for row, prompt in enumerate(contrast.traces.prompts):
        rows.setdefault((prompt.label, prompt.category or ""), []).append(row)
    return dict(sorted(rows.items()))


def _test_rows(monitor: Monitor, test: Contrast) -> list[Json]:
    """Recall first, then the share flagged of each category."""
    tripped, groups = monitor.trips(test.traces), np.array(test.groups)
    whole = {
        (label, "all"): test.traces.prompts.rows_where(label=label)
        for label in (test.positive, test.negative)
    }
    parts = [*whole.items(), *((key, rows) for key, rows in _categories(test).items() if key[1])]
    return [
        {
            "label": label,
            "category": category,
            "n": len(rows),
            "flagged": stats.rate(tripped[rows], groups[rows]),
        }
        for (label, category), rows in parts
    ]
