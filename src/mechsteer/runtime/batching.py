"""Batches sized by a token budget, and what a pass over one returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechsteer.errors import ModelError
from mechsteer.runtime.rows import Index, Row

NextLogits = Float[Tensor, "row vocab"]
# A row's logits cost as much memory as this many tokens' activations.
_LOGITS_PER_TOKEN = 32768


class _OutOfMemory(ModelError):
    """One item did not fit. If it is part of a larger batch, that batch holds memory and can still shrink."""


@dataclass(frozen=True)
class Pass:
    """Results for the rows numbered `members`, in a flat list of tokens that rows may share.

    `paths[i]` finds a member's tokens in each activation, and `predictions[i]` its rows of `logits`.
    """

    members: Sequence[int]
    paths: Sequence[Index]
    activations: dict[str, Shaped[Tensor, "token ..."]]
    predictions: Sequence[Index] = ()
    logits: Float[Tensor, "prediction vocab"] | None = None


class Decoder(Protocol):
    """A batch in the middle of generation. `logits` predict each row's next token."""

    logits: NextLogits

    def feed(self, tokens: Int[Tensor, " row"]) -> None: ...
    def keep(self, rows: list[int]) -> None: ...


class Backend(Protocol):
    def run(self, rows: Sequence[Row], hooks: Sequence[str], consume: Callable[[Pass], None]) -> None:
        """Pass every row's `hooks` to `consume` or, given no hooks, the logits that predict its reply."""

    def decoder(self, rows: Sequence[Row], n_new: int) -> Decoder: ...


def token_budget(device: torch.device) -> int:
    """A CPU is fastest while a batch's activations fit its cache; an accelerator wants more."""
    return 2048 if device.type == "cpu" else 16384


def prediction_cost(row: Row, d_vocab: int) -> int:
    return row.n_predictions * d_vocab // _LOGITS_PER_TOKEN


def in_batches(
    order: Sequence[int],
    cost: Callable[[Sequence[int], int], float],
    budget: float,
    run: Callable[[list[int]], None],
) -> None:
    """Run consecutive items in batches, halving the budget whenever memory runs out.

    `cost(batch, item)` is what adding `item` to `batch` spends.
    """
    done = 0
    while done < len(order):
        batch: list[int] = []
        spent = 0.0
        for position in range(done, len(order)):
            price = cost(batch, order[position])
            if batch and spent + price > budget:
                break
            batch.append(order[position])
            spent += price
        try:
            run(batch)
            done += len(batch)
        except (RuntimeError, _OutOfMemory) as error:
            if not isinstance(error, torch.OutOfMemoryError | _OutOfMemory) and "allocate memory" not in str(
                error
            ):
                raise
            if len(batch) == 1:
                raise _OutOfMemory(
                    "Out of memory on a single prompt. Use bfloat16, shorter prompts or a larger device."
                ) from error
            budget = spent / 2
