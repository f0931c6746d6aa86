"""A batch as a prefix tree: every shared beginning is computed once, and nothing is padded."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mechsteer.runtime.padded import pad
from mechsteer.runtime.rows import Index, shared_length

Queries = Float[Tensor, "token head d_head"]
Keys = Float[Tensor, "token kv_head d_head"]
_BLOCK = 32
_VECTOR_WIDTH = 16


def additive(visible: Bool[Tensor, "*shape"], dtype: torch.dtype) -> Float[Tensor, "*shape"]:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def attention(
    queries: Float[Tensor, "batch kv_head query d_head"],
    keys: Float[Tensor, "batch kv_head key d_head"],
    values: Float[Tensor, "batch kv_head key d_head"],
    mask: Float[Tensor, "batch 1 #query key"],
    scale: float | None,
) -> Float[Tensor, "batch kv_head query d_head"]:
    # On a CPU, plain products beat the fused kernel twice over in bfloat16, and when decoding.
    if not queries.is_cpu or (queries.dtype != torch.bfloat16 and mask.shape[2] > 1):
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    return torch.add(mask, queries @ keys.mT, alpha=scale or queries.shape[-1] ** -0.5).softmax(-1) @ values


class PrefixTree:
    """Nodes in depth-first order, built from sorted keys. `paths[i]` lists the nodes of key i."""

    def __init__(self, keys: Sequence[tuple[int, ...]], device: torch.device) -> None:
        self.paths: list[Index] = []
        previous: tuple[int, ...] = ()
        size, path = 0, np.zeros(0, dtype=np.int64)
        for key in keys:
            shared = shared_length(previous, key)
            path = np.concatenate([path[:shared], np.arange(size, size + len(key) - shared)])
            self.paths.append(path)
            size, previous = size + len(key) - shared, key

        # Attention goes block by block. In depth-first order a block's nodes can see only each other
        # and the ancestors of its first node, so the cost follows the depth, not the size of the batch.
        self._block = _BLOCK * min(8, 1 + max(map(len, keys)) // 192)
        total = -(-size // self._block) * self._block
        packed, self.positions, owners = np.zeros((3, total), dtype=np.int64)
        subtree_end = np.arange(1, total + 1)
        for owner, (key, path) in enumerate(zip(keys, self.paths, strict=True)):
            packed[path], self.positions[path], owners[path] = key, np.arange(len(key)), owner
            subtree_end[path] = path[-1] + 1
        self.tokens, self.edit_numbers = packed & 0xFFFFFFFF, packed >> 32

        blocks = np.arange(total).reshape(-1, self._block)
        seen = [np.r_[self.paths[owners[own[0]]][: self.positions[own[0]]], own] for own in blocks]
        lengths = np.array([len(part) for part in seen])
        nodes = np.pad(pad(seen), [(0, 0), (0, -lengths.max() % _VECTOR_WIDTH)])
        real = np.arange(nodes.shape[1]) < lengths[:, None]
        query, key_node = blocks[:, :, None], nodes[:, None, :]
        self._visible = real[:, None, :] & (key_node <= query) & (query < subtree_end[key_node])
        self._blocks, self._nodes = blocks, nodes
        self._gather = torch.as_tensor(nodes.ravel(), device=device)
        self._masks: dict[tuple[int | None, int], Float[Tensor, "block 1 query key"]] = {}

    def attend(
        self, query: Queries, key: Keys, value: Keys, scale: float | None, window: int | None
    ) -> Queries:
        n_blocks, n_kv_heads = len(self._blocks), key.shape[1]
        # Heads that share keys count as more queries, which saves repeating the keys.
        n_groups = query.shape[1] // n_kv_heads
        if (window, n_groups) not in self._masks:
            visible = self._visible
            if window:
                reach = self.positions[self._blocks][:, :, None] - window
                visible = visible & (self.positions[self._nodes][:, None, :] > reach)
            repeated = torch.as_tensor(visible, device=query.device).repeat_interleave(n_groups, dim=1)
            self._masks[window, n_groups] = additive(repeated[:, None], query.dtype)
        keys, values = (
            part.contiguous().index_select(0, self._gather).unflatten(0, (n_blocks, -1)).transpose(1, 2)
            for part in (key, value)
        )
        queries = rearrange(
            query, "(block q) (kv group) d -> block kv (q group) d", block=n_blocks, kv=n_kv_heads
        )
        mixed = attention(queries, keys, values, self._masks[window, n_groups], scale)
        return rearrange(mixed, "block kv (q group) d -> (block q) (kv group) d", group=n_groups)
