"""The gate of a defense."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from mechsteer import stats
from mechsteer.prompts.splits import Split, clusters
from mechsteer.traces.trace_set import TraceSet
from mechsteer.vectors.gates import Combination, Monitor, all_of, monitors_of
from mechsteer.vectors.monitors import fit_monitor

_MAX_MONITORS = 3


def monitor_layers(n_layers: int) -> range:
    return range(int(0.4 * n_layers), int(0.75 * n_layers) + 1, max(1, n_layers // 14))


def fit_gate(
    split: Split[TraceSet], positive: str, negative: str, rate: float, seed: int, pooling: str | None = None
) -> Combination:
    """A monitor against each benign category, all of which must trip.

    Topic tells attacks from everyday questions, and intent tells them from security questions; one linear
    monitor does both worse. The hardest category gets the whole `rate`, and the others can afford half.
    Categories that are many or small share one monitor.
    """

    def fit(category: str | None, rate: float) -> Monitor:
        parts = Split(
            *(
                part.filter(lambda p: p.label == positive or category in (None, p.category or ""))
                for part in split
            )
        )
        monitor = fit_monitor(
            parts, positive=positive, negative=negative, false_positive_rate=rate, pooling=pooling, seed=seed
        )
        return replace(
            monitor, vectors=tuple(v.renamed(f"{positive}-{category or negative}") for v in monitor.vectors)
        )

    counts = Counter({prompt.category or "": 0 for prompt in split.train.prompts.filter(label=negative)})
    counts.update(prompt.category or "" for prompt in split.validation.prompts.filter(label=negative))
    if not 1 < len(counts) <= _MAX_MONITORS or min(counts.values()) < 2 / rate:
        return all_of(fit(None, rate))
    monitors = {category: fit(category, rate / 2) for category in sorted(counts)}
    attacks = split.validation.filter(label=positive)
    hardest = min(monitors, key=lambda category: monitors[category].trips(attacks).mean())
    return all_of(*(monitors | {hardest: fit(hardest, rate)}).values())


def describe_trips(gate: Combination, test: TraceSet, positive: str) -> str:
    tripped = np.all([monitor.trips(test) for monitor in monitors_of(gate)], axis=0)
    kinds = np.array([p.label if p.label == positive else p.category or p.label for p in test.prompts])
    groups = np.array(clusters(test.prompts))
    shares = (
        f"{kind} {stats.rate(tripped[kinds == kind], groups[kinds == kind])}" for kind in sorted(set(kinds))
    )
    return f"Share of test prompts that trip the gate: {'; '.join(shares)}."
