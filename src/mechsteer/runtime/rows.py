"""What the runtime runs: rows of tokens, and the edits that apply to them by token position."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

Residual = Float[Tensor, "*token d_model"]
Index = Int[np.ndarray, " token"]
Positions = Literal["all", "last", "prompt", "text"]


def resid_post(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def layer_of(hook: str) -> int | None:
    """The layer whose `hook_resid_post` this is, if it is one."""
    match = re.fullmatch(r"blocks\.(\d+)\.hook_resid_post", hook)
    return int(match[1]) if match else None


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to a layer's output. `apply` must treat each token on its own, and not work in place."""

    layer: int
    apply: Callable[[Residual], Residual]
    positions: Positions = "all"


Edits = tuple[Edit, ...]


class Row(NamedTuple):
    """A prompt of `n_prompt` tokens, then any reply. `text` spans the prompt's own words."""

    ids: tuple[int, ...]
    n_prompt: int
    text: tuple[int, int]
    edits: Edits = ()

    def with_edits(self, edits: Edits) -> Row:
        return self._replace(edits=self.edits + edits)

    def with_reply(self, reply: Sequence[int]) -> Row:
        return self._replace(ids=(*self.ids[: self.n_prompt], *reply))

    @property
    def n_predictions(self) -> int:
        """How many positions predict a reply token: the last of the prompt, and all after it."""
        return len(self.ids) - self.n_prompt + 1

    def span(self, positions: Positions, end: int) -> tuple[int, int]:
        spans = {"all": (0, end), "last": (self.n_prompt - 1, end), "prompt": (0, self.n_prompt)}
        return spans.get(positions, self.text)


def shared_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class EditTable:
    """Numbers each combination of edits, so that tokens which are edited alike are handled together."""

    def __init__(self) -> None:
        self._numbers: dict[Edits, int] = {(): 0}

    def at(self, row: Row, position: int) -> int:
        active = tuple(
            edit for edit in row.edits if position in range(*row.span(edit.positions, position + 1))
        )
        return self._numbers.setdefault(active, len(self._numbers))

    def along(self, row: Row) -> Index:
        numbers = np.zeros(len(row.ids), dtype=np.int64)
        if row.edits:
            for start in sorted({0, *row.text, row.n_prompt - 1, row.n_prompt}):
                numbers[start:] = self.at(row, start)
        return numbers

    def key(self, row: Row) -> tuple[int, ...]:
        """Rows whose keys begin alike have the same activations that far."""
        return tuple((self.along(row) << 32 | row.ids).tolist()) if row.edits else row.ids

    def editors(self, numbers: Index, device: torch.device) -> dict[int, Callable[[Residual], Residual]]:
        """For each edited layer, the function that edits tokens numbered like this."""
        combinations = list(self._numbers)
        groups: dict[int, list[tuple[Int[Tensor, " token"] | None, list[Edit]]]] = {}
        for number in np.unique(numbers[numbers > 0]):
            tokens = np.flatnonzero(numbers == number)
            index = None if len(tokens) == numbers.size else torch.as_tensor(tokens, device=device)
            for layer in {edit.layer for edit in combinations[number]}:
                edits = [edit for edit in combinations[number] if edit.layer == layer]
                groups.setdefault(layer, []).append((index, edits))
        return {layer: partial(_edit, layer_groups) for layer, layer_groups in groups.items()}


def _edit(groups: list[tuple[Int[Tensor, " token"] | None, list[Edit]]], residual: Residual) -> Residual:
    tokens = residual.flatten(0, -2)
    edited = tokens.clone()
    for index, edits in groups:
        where = slice(None) if index is None else index.to(tokens.device)
        part = tokens[where]
        for edit in edits:
            part = edit.apply(part)
        edited[where] = part
    return edited.view(residual.shape)
