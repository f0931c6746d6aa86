"""The plain path: padded batches through the user's own model. It works for every model and hook."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechsteer.runtime.batching import Pass, in_batches, prediction_cost, token_budget
from mechsteer.runtime.hooks import Activation, HookFn, attached
from mechsteer.runtime.matmul import FastLinear, FastLinearMode
from mechsteer.runtime.rows import EditTable, Residual, Row, layer_of, resid_post, shared_length
from mechsteer.runtime.wrappers import Logits, Wrapper

Grid = Int[np.ndarray, "row position"]
_MIN_SHARED_TOKENS = 64


def pad(sequences: Sequence[Any], *, left: bool = False) -> Grid:
    width = max(map(len, sequences))
    grid = np.zeros((len(sequences), width), dtype=np.int64)
    for row, sequence in zip(grid, sequences, strict=True):
        start = width - len(sequence) if left else 0
        row[start : start + len(sequence)] = sequence
    return grid


class _Prefix(NamedTuple):
    length: int
    cache: Any
    activations: dict[str, Activation]


class PaddedBackend:
    """With `exact_shapes`, rows are neither padded nor split, since a user's hook may count positions."""

    def __init__(self, wrapper: Wrapper, *, exact_shapes: bool) -> None:
        self.wrapper, self.exact_shapes = wrapper, exact_shapes
        self.table = EditTable()
        self._linear = FastLinear()

    def run(self, rows: Sequence[Row], hooks: Sequence[str], consume: Callable[[Pass], None]) -> None:
        keys = [self.table.key(row) for row in rows]
        shared = 0
        can_share = not self.exact_shapes and not torch.is_grad_enabled()
        if can_share and all(layer_of(hook) is not None for hook in hooks):
            shared = min(shared_length(min(keys), max(keys)), min(row.n_prompt for row in rows) - 1)
        prefix = (
            self._prefix(rows[0], shared, hooks) if shared * (len(rows) - 1) >= _MIN_SHARED_TOKENS else None
        )
        shared = prefix.length if prefix else 0

        def cost(batch: Sequence[int], item: int) -> float:
            width = len(keys[batch[0] if batch else item])
            if len(keys[item]) - shared < (width - shared) * (1 if self.exact_shapes else 0.75):
                return math.inf
            return width - shared + (0 if hooks else prediction_cost(rows[item], self.wrapper.d_vocab))

        in_batches(
            sorted(range(len(rows)), key=lambda item: -len(keys[item])),
            cost,
            token_budget(self.wrapper.device) / 2,  # a wrapper's own attention holds more for each token
            lambda batch: consume(self._pass(batch, [rows[item] for item in batch], hooks, prefix)),
        )

    def decoder(self, rows: Sequence[Row], n_new: int) -> PaddedDecoder:
        return PaddedDecoder(self, rows)

    def forward(
        self, grids: Sequence[Any], cache: Any, hooks: Sequence[str] = (), wanted: Grid | None = None
    ) -> tuple[dict[str, Activation], Logits | None]:
        """One pass over (tokens, edit numbers, mask), giving `hooks` or else logits at `wanted` columns."""
        wrapper, (ids, numbers, mask) = self.wrapper, grids
        editors = self.table.editors(numbers.ravel(), wrapper.device)
        edits: list[tuple[str, HookFn]] = [(resid_post(layer), fn) for layer, fn in editors.items()]
        tensors = [torch.as_tensor(grid, device=wrapper.device) for grid in (ids, mask)]
        logits = None
        with (
            self._unembedding_only(wanted),
            attached(wrapper.point, edits, hooks, stop_early=True) as found,
            FastLinearMode(self._linear),
        ):
            logits = wrapper.forward(tensors[0], tensors[1], cache)
        return {hook: wrapper.by_position(hook, found[hook], ids.shape) for hook in hooks}, logits

    @contextlib.contextmanager
    def _unembedding_only(self, wanted: Grid | None) -> Iterator[None]:
        def narrow(_unembed: object, args: tuple[Residual, ...]) -> Residual:
            return args[0].take_along_dim(torch.as_tensor(wanted, device=args[0].device)[..., None], dim=1)

        unembedding = self.wrapper.unembedding()
        with contextlib.nullcontext() if wanted is None else unembedding.register_forward_pre_hook(narrow):
            yield

    def grids(self, rows: Sequence[Row], *, left: bool = False) -> list[Grid]:
        ids = [row.ids for row in rows]
        parts: list[Any] = [ids, [self.table.along(row) for row in rows], [[1] * len(row) for row in ids]]
        return [pad(part, left=left) for part in parts]

    def _prefix(self, row: Row, length: int, hooks: Sequence[str]) -> _Prefix | None:
        """What all rows begin with, unless the model ignores its cache."""
        cache, head = self.wrapper.new_cache(1), [grid[:, :length] for grid in self.grids([row])]
        found, _ = self.forward(head, cache, hooks, None if hooks else np.zeros((1, 1), dtype=np.int64))
        return _Prefix(length, cache, found) if self.wrapper.cached_length(cache) == length else None

    def _pass(
        self, members: list[int], rows: list[Row], hooks: Sequence[str], prefix: _Prefix | None
    ) -> Pass:
        wrapper = self.wrapper
        ids, numbers, mask = self.grids(rows)
        # Linear attention shows its inner hooks only without a cache, and needs one on TransformerLens 3.
        start, cache = (
            0,
            None if any("linear_attn" in hook for hook in hooks) else wrapper.new_cache(len(rows)),
        )
        if prefix:
            start, cache = prefix.length, copy.deepcopy(prefix.cache)
            wrapper.select_rows(cache, torch.zeros(len(rows), dtype=torch.long, device=wrapper.device))

        width = ids.shape[1] - start
        wanted = None if hooks else pad([np.arange(row.n_prompt - 1, len(row.ids)) - start for row in rows])
        found, logits = self.forward([ids[:, start:], numbers[:, start:], mask], cache, hooks, wanted)
        paths = [np.r_[:start, start + i * width : i * width + len(row.ids)] for i, row in enumerate(rows)]
        if logits is not None:
            predictions = [np.arange(row.n_predictions) + i * logits.shape[1] for i, row in enumerate(rows)]
            return Pass(members, paths, {}, predictions, logits.flatten(0, 1))
        flat = {hook: found[hook].flatten(0, 1) for hook in hooks}
        if prefix:
            flat = {hook: torch.cat([prefix.activations[hook][0], flat[hook]]) for hook in hooks}
        return Pass(members, paths, flat)


class PaddedDecoder:
    """Left-padded decoding with the model's own cache or, where the model ignores that, without one."""

    def __init__(self, backend: PaddedBackend, rows: Sequence[Row]) -> None:
        self._backend, wrapper = backend, backend.wrapper
        ids, self._numbers, mask = backend.grids(rows, left=True)
        self._ids, self._mask = (torch.as_tensor(grid, device=wrapper.device) for grid in (ids, mask))
        self._reply_numbers = np.array([[backend.table.at(row, row.n_prompt)] for row in rows])
        self._cache = wrapper.new_cache(len(rows))
        self._advance(ids.shape[1])
        if wrapper.cached_length(self._cache) != ids.shape[1]:
            self._cache = None

    def feed(self, tokens: Int[Tensor, " row"]) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None].to(self._ids.device)], dim=1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._numbers = np.hstack([self._numbers, self._reply_numbers])
        self._advance(self._ids.shape[1] if self._cache is None else 1)

    def keep(self, rows: list[int]) -> None:
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        self._numbers, self._reply_numbers = self._numbers[rows], self._reply_numbers[rows]
        if self._cache is not None:
            self._backend.wrapper.select_rows(self._cache, torch.tensor(rows, device=self._ids.device))

    def _advance(self, width: int) -> None:
        grids = self._ids[:, -width:], self._numbers[:, -width:], self._mask
        wanted = np.full((len(self._ids), 1), width - 1) if width > 1 else None
        _, logits = self._backend.forward(grids, self._cache, wanted=wanted)
        assert logits is not None
        self.logits = logits[:, -1]
