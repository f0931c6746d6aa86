"""From the tokens of a pass to one value for each row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.nn.functional import embedding_bag

from mechsteer.errors import InputError
from mechsteer.runtime.batching import Pass
from mechsteer.runtime.encoder import Encoder
from mechsteer.runtime.padded import pad
from mechsteer.runtime.rows import Index, Row
from mechsteer.runtime.wrappers import is_pattern

SENTENCES = "sentences"
POOLINGS = ("mean", "last", "response", "tokens", SENTENCES)
RAGGED = ("tokens", SENTENCES)
NORM = "norm"  # kept beside the poolings: the median norm of the prompt's own tokens
Pooled = dict[tuple[str, str], list[Shaped[Tensor, "..."]]]


def token_span(row: Row, pooling: str) -> tuple[int, int]:
    own = row.text if row.text[0] < row.text[1] else (row.n_prompt - 1, row.n_prompt)
    spans = {"last": (row.n_prompt - 1, row.n_prompt), "response": (row.n_prompt, len(row.ids))}
    return {**spans, "mean": row.text, NORM: own, SENTENCES: own, "tokens": (0, len(row.ids))}[pooling]


def require_poolable(rows: Sequence[Row], poolings: Sequence[str]) -> None:
    for number, row in enumerate(rows):
        if "mean" in poolings and row.text[0] >= row.text[1]:
            raise InputError(
                f"Row {number} is a single token at position 0, which the mean never includes. "
                'Lengthen it, or use pooling="last".'
            )


def pool(
    done: Pass, rows: Sequence[Row], poolings: Sequence[str], encoder: Encoder, *, centre: bool
) -> Pooled:
    """`rows` are the pass's members. With `centre`, norms leave out each token's mean."""
    pooled: Pooled = {}
    for pooling in poolings:
        parts = [path[slice(*token_span(row, pooling))] for row, path in zip(rows, done.paths, strict=True)]
        if pooling == SENTENCES:
            by_row = [
                np.split(part, encoder.sentence_breaks(row)) for row, part in zip(rows, parts, strict=True)
            ]
            parts = [sentence for sentences in by_row for sentence in sentences]
        for hook, tokens in done.activations.items():
            if pooling == NORM and is_pattern(hook):
                continue
            values = _pool(tokens, parts, pooling, centre)
            if pooling == SENTENCES:
                values = list(torch.stack(values).split(list(map(len, by_row))))
            if is_pattern(hook):  # the last axis is the keys, of which the padding is not the row's
                values = [value[..., : len(row.ids)] for value, row in zip(values, rows, strict=True)]
            pooled[hook, pooling] = values
    return pooled


def stack_rows(values: list[Shaped[Tensor, "..."]]) -> Shaped[Tensor, "row ..."]:
    """Rows with fewer sentences repeat their last, which leaves a maximum as it was."""
    if values[0].ndim == 1:
        return torch.stack(values)
    slots = torch.arange(max(map(len, values)), device=values[0].device)
    return torch.stack([value[slots.clamp(max=len(value) - 1)] for value in values])


def _pool(
    tokens: Shaped[Tensor, "token ..."], parts: list[Index], pooling: str, centre: bool
) -> list[Shaped[Tensor, "..."]]:
    def tensor(values: Index) -> Tensor:
        return torch.from_numpy(values).to(tokens.device, non_blocking=True)

    lengths = [len(part) for part in parts]
    flat = tokens.reshape(len(tokens), -1)
    if pooling == NORM:
        wide = flat.float()
        norms = torch.linalg.vector_norm(wide - wide.mean(-1, keepdim=True) if centre else wide, dim=-1)
        padded = torch.cat([norms.new_full((1,), torch.nan), norms])[
            tensor(pad([part + 1 for part in parts]))
        ]
        return list(padded.nanmedian(dim=1).values)
    index = tensor(np.concatenate(parts))
    if pooling == "tokens":
        return list(tokens.index_select(0, index).split(lengths))
    if pooling == "last":
        return list(tokens.index_select(0, index))
    means = embedding_bag(index, flat.float(), tensor(np.cumsum([0, *lengths[:-1]])), mode="mean")
    return list(
        means.to(tokens.dtype if tokens.is_floating_point() else means.dtype).view(-1, *tokens.shape[1:])
    )
