"""Numbers for how sound a reply is, read from the unsteered model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mechsteer.evaluation.degeneracy import repetition
from mechsteer.runtime.decoding import Reply
from mechsteer.runtime.rows import Row
from mechsteer.runtime.runner import Runner


def surprisals(runner: Runner, contexts: Sequence[Row], replies: Sequence[Reply]) -> list[float]:
    """Nats for each token of each reply after its context, without any steering. NaN for an empty reply."""
    rows = [row._replace(edits=()).with_reply(reply) for row, reply in zip(contexts, replies, strict=True)]
    return [-float(values.mean()) if len(values) else math.nan for values in runner.log_likelihoods(rows)]


def coherence(text: str, surprisal: float) -> float:
    """From 0 to 1: mean token probability times the share not repeated, since loops are likely text."""
    return math.exp(-surprisal) * (1 - repetition(text)) if text.strip() else 0.0
