"""The fast path: prefix trees through the model's twin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechsteer.runtime.batching import Pass, in_batches, prediction_cost, token_budget
from mechsteer.runtime.hooks import HookFn
from mechsteer.runtime.matmul import FastLinear
from mechsteer.runtime.padded import pad
from mechsteer.runtime.rows import EditTable, Index, Residual, Row, resid_post, shared_length
from mechsteer.runtime.tree import Keys, PrefixTree, Queries, additive, attention
from mechsteer.runtime.twin import Twin
from mechsteer.runtime.wrappers import Wrapper

# Given a pass's members and paths, the function that is handed each layer's keys and values.
KeepKeys = Callable[[Sequence[int], Sequence[Index]], Callable[[int, Keys, Keys], None]]
Stems = tuple[int, dict[tuple[int, ...], Residual]]


class PackedBackend:
    def __init__(self, wrapper: Wrapper, twin: Twin) -> None:
        self.wrapper, self.twin = wrapper, twin
        self.table, self.linear = EditTable(), FastLinear()
        self.windows_seen: set[int | None] = set()

    def run(
        self,
        rows: Sequence[Row],
        hooks: Sequence[str],
        consume: Callable[[Pass], None],
        keep_keys: KeepKeys | None = None,
    ) -> None:
        keys = [self.table.key(row) for row in rows]
        stems = None if hooks else self._stems(rows, keys, keep_keys)

        def cost(batch: Sequence[int], item: int) -> float:
            new = len(keys[item]) - (shared_length(keys[batch[-1]], keys[item]) if batch else 0)
            return new + (0 if hooks else prediction_cost(rows[item], self.wrapper.d_vocab))

        def run(batch: list[int]) -> None:
            tree = PrefixTree([keys[item] for item in batch], self.wrapper.device)
            consume(self._pass(batch, [rows[item] for item in batch], tree, hooks, stems, keep_keys))

        in_batches(
            sorted(range(len(rows)), key=keys.__getitem__), cost, token_budget(self.wrapper.device), run
        )

    def decoder(self, rows: Sequence[Row], n_new: int) -> PackedDecoder:
        return PackedDecoder(self, rows, n_new)

    def editors(self, numbers: Index) -> list[tuple[str, HookFn]]:
        return [
            (resid_post(layer), fn) for layer, fn in self.table.editors(numbers, self.wrapper.device).items()
        ]

    def tensor(self, values: Int[np.ndarray, "..."]) -> Int[Tensor, "..."]:
        return torch.from_numpy(values).to(self.wrapper.device, non_blocking=True)

    def _stems(
        self, rows: Sequence[Row], keys: Sequence[tuple[int, ...]], keep_keys: KeepKeys | None
    ) -> Stems | None:
        """Where the same tokens run under several edits, run the layers below the edits once."""
        if len(set(keys)) < 1.5 * len({row.ids for row in rows}):
            return None
        layer = min(edit.layer for row in rows for edit in row.edits)
        stems: dict[tuple[int, ...], Residual] = {}

        def keep(done: Pass) -> None:
            for ids, path in {
                rows[item].ids: path for item, path in zip(done.members, done.paths, strict=True)
            }.items():
                stems[ids] = done.activations[resid_post(layer)][self.tensor(path)]

        self.run([row._replace(edits=()) for row in rows], [resid_post(layer)], keep, keep_keys)
        return layer, stems

    def _pass(
        self,
        members: list[int],
        rows: list[Row],
        tree: PrefixTree,
        hooks: Sequence[str],
        stems: Stems | None,
        keep_keys: KeepKeys | None,
    ) -> Pass:
        keep = keep_keys(members, tree.paths) if keep_keys else None

        def attend(
            layer: int, query: Queries, key: Keys, value: Keys, scale: float | None, window: int | None
        ) -> Queries:
            self.windows_seen.add(window)
            if keep:
                keep(layer, key, value)
            return tree.attend(query, key, value, scale, window)

        edits = self.editors(tree.edit_numbers)
        options: dict[str, Any] = {}
        if stems:
            nodes, first = np.unique(np.concatenate(tree.paths), return_index=True)
            known = torch.cat([stems[1][row.ids] for row in rows])[self.tensor(first)]
            edits.insert(
                0, (resid_post(stems[0]), lambda blank: torch.cat([known[None], blank[:, len(nodes) :]], 1))
            )
            options["n_skipped"] = stems[0] + 1
        predictions: list[Index] = []
        if not hooks:
            ends = [path[row.n_prompt - 1 :] for row, path in zip(rows, tree.paths, strict=True)]
            wanted = np.unique(np.concatenate(ends))
            predictions = [np.searchsorted(wanted, end) for end in ends]
            options["logits_to_keep"] = self.tensor(wanted)
        tokens, positions = self.tensor(tree.tokens), self.tensor(tree.positions)
        found, logits = self.twin.forward(tokens, positions, attend, self.linear, edits, hooks, **options)
        return Pass(members, tree.paths, found, predictions, logits)


class PackedDecoder:
    """Decoding over a cache that is allocated once and written in place. Prompts end at one column."""

    def __init__(self, backend: PackedBackend, rows: Sequence[Row], n_new: int) -> None:
        self._backend = backend
        self._column = self._prompt_width = max(len(row.ids) for row in rows)
        self._shape = len(rows), self._column + n_new
        self._cache: dict[int, list[Float[Tensor, "row kv_head column d_head"]]] = {}
        self._starts = backend.tensor(np.array([self._column - len(row.ids) for row in rows]))
        self._numbers = np.array([backend.table.at(row, row.n_prompt) for row in rows])
        self._edits = backend.editors(self._numbers)
        first: dict[int, Float[Tensor, " vocab"]] = {}

        def keep_logits(done: Pass) -> None:
            assert done.logits is not None
            for member, prediction in zip(done.members, done.predictions, strict=True):
                first[member] = done.logits[prediction[0]]

        backend.run(rows, (), keep_logits, self._prompt_keeper)
        self.logits = torch.stack([first[row] for row in range(len(rows))])

    def feed(self, tokens: Int[Tensor, " row"]) -> None:
        backend, column = self._backend, self._column
        masks: dict[int | None, Float[Tensor, "row 1 1 column"]] = {}

        def attend(
            layer: int, query: Queries, key: Keys, value: Keys, scale: float | None, window: int | None
        ) -> Queries:
            if window not in masks:
                first = self._starts.clamp(min=column + 1 - window) if window else self._starts
                visible = torch.arange(column + 1, device=first.device) >= first[:, None]
                masks[window] = additive(visible[:, None, None], query.dtype)
            keys, values = (part[:, :, : column + 1] for part in self._cache[layer])
            keys[:, :, column], values[:, :, column] = key, value
            queries = query.unflatten(1, (key.shape[1], -1))
            return attention(queries, keys, values, masks[window], scale).flatten(1, 2)

        _, logits = backend.twin.forward(tokens, column - self._starts, attend, backend.linear, self._edits)
        assert logits is not None
        self.logits, self._column = logits, column + 1

    def keep(self, rows: list[int]) -> None:
        index = self._backend.tensor(np.array(rows))
        for layer, parts in self._cache.items():
            self._cache[layer] = [part.index_select(0, index) for part in parts]
        self._starts, self._numbers = self._starts[index], self._numbers[rows]
        self._edits = self._backend.editors(self._numbers)

    def _prompt_keeper(
        self, members: Sequence[int], paths: Sequence[Index]
    ) -> Callable[[int, Keys, Keys], None]:
        # Padding copies node 0, so that the masked columns hold finite numbers.
        nodes = pad([np.zeros(self._prompt_width), *paths], left=True)[1:]
        rows, index = self._backend.tensor(np.array(members)), self._backend.tensor(nodes.ravel())

        def keep(layer: int, *new: Keys) -> None:
            if layer not in self._cache:
                n_rows, width = self._shape
                self._cache[layer] = [
                    part.new_empty(n_rows, part.shape[1], width, part.shape[2]) for part in new
                ]
            for stored, part in zip(self._cache[layer], new, strict=True):
                by_row = part.contiguous().index_select(0, index).unflatten(0, nodes.shape)
                stored[rows, :, : self._prompt_width] = by_row.transpose(1, 2)

        return keep
