"""Choosing the fastest path that gives the plain path's result on this model."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechsteer.runtime.batching import Backend, Pass
from mechsteer.runtime.hooks import has_foreign_hooks, is_foreign_module
from mechsteer.runtime.packed import PackedBackend
from mechsteer.runtime.padded import PaddedBackend
from mechsteer.runtime.rows import Edit, Row, layer_of, resid_post
from mechsteer.runtime.twin import Twin, Unsupported
from mechsteer.runtime.wrappers import BridgeWrapper, Wrapper

# model -> (the state it was checked in, its twin or why it has none)
_verdicts: weakref.WeakKeyDictionary[Any, tuple[object, Twin | str]] = weakref.WeakKeyDictionary()


def choose_backend(
    wrapper: Wrapper, modules: Sequence[nn.Module], hooks: Sequence[str]
) -> tuple[Backend, str]:
    """The backend for one job, and a line that says which it is and why."""
    if has_foreign_hooks(modules):
        return PaddedBackend(wrapper, exact_shapes=True), "unpadded batches: your own hooks are attached"
    if any(layer_of(hook) is None for hook in hooks):
        twin: Twin | str = "a hook other than hook_resid_post is read"
    else:
        twin = _checked_twin(wrapper, modules)
    if isinstance(twin, str):
        return PaddedBackend(wrapper, exact_shapes=False), f"padded batches: {twin}"
    return PackedBackend(wrapper, twin), "prefix trees"


def _checked_twin(wrapper: Wrapper, modules: Sequence[nn.Module]) -> Twin | str:
    if not isinstance(wrapper, BridgeWrapper):
        return "it is a HookedTransformer"
    if any(map(is_foreign_module, modules)):
        return "it holds modules of another package"
    weights = [
        weight for module in modules for weight in vars(module)["_parameters"].values() if weight is not None
    ]
    if any(weight.device != wrapper.device for weight in weights):
        return "it is spread over devices"

    def state(twin: Twin | str) -> object:
        # The twin follows edits to the weights it shares. A bridge also splits copies off fused weights.
        copies = [] if isinstance(twin, str) else _unshared(weights, twin)
        return [*map(id, modules), *map(id, weights), wrapper.dtype, wrapper.device, *map(_checksum, copies)]

    checked_in, twin = _verdicts.get(wrapper.model, (None, ""))
    if checked_in != state(twin):
        try:
            twin = Twin(wrapper.model)
            if wrapper.dtype != torch.float32 and any(weight.ndim > 1 for weight in _unshared(weights, twin)):
                raise Unsupported("it keeps copies of weights, which half precision is too coarse to check")
            _require_agreement(wrapper, twin)
        except Exception as error:  # whatever an unknown architecture raises, the plain path remains
            twin = str(error) if isinstance(error, Unsupported) else f"its twin failed ({error!r})"
        _verdicts[wrapper.model] = state(twin), twin
    return twin


def _unshared(weights: Sequence[Tensor], twin: Twin) -> list[Tensor]:
    shared = {weight.untyped_storage().data_ptr() for weight in twin.weights}
    return [weight for weight in weights if weight.untyped_storage().data_ptr() not in shared]


def _checksum(weight: Float[Tensor, "..."]) -> tuple[float, float]:
    return weight.detach().sum().item(), torch.linalg.vector_norm(weight.detach()).item()


@torch.no_grad()
def _require_agreement(wrapper: Wrapper, twin: Twin) -> None:
    """Branching rows, edits, shared lower layers and a cached step must all match the user's model."""
    middle = wrapper.n_layers // 2
    tokens = [token * 37 % wrapper.d_vocab for token in range(11, 23)]
    shift = Edit(middle, lambda residual: residual + residual.roll(1, -1) / 8, "last")
    rows = [
        Row((*tokens[:3], *tail), 6, (1, 6), edits)
        for tail, edits in [(tokens[3:7], ()), (tokens[7:11], ()), (tokens[7:11], (shift,))]
    ]
    packed = PackedBackend(wrapper, twin)
    decoder = packed.decoder([row.with_reply(()) for row in rows], 1)
    decoder.feed(torch.tensor([row.ids[-1] for row in rows], device=wrapper.device))
    if twin.window and twin.window not in packed.windows_seen:
        raise Unsupported("its attention is not told of the sliding window")

    def read(backend: Backend, hooks: list[str]) -> Float[Tensor, "row width"]:
        found = {}

        def keep(done: Pass) -> None:
            values = done.activations[hooks[0]] if done.logits is None else done.logits
            for member, path in zip(done.members, done.predictions or done.paths, strict=True):
                found[member] = values[path[-1]]

        backend.run(rows, hooks, keep)
        return torch.stack([found[member] for member in range(len(rows))])

    plain, hook = PaddedBackend(wrapper, exact_shapes=True), [resid_post(middle)]
    tolerance = 5e-5 if wrapper.dtype == torch.float32 else 0.08
    for ours, theirs in [(decoder.logits, read(plain, [])), (read(packed, hook), read(plain, hook))]:
        if not ((ours - theirs).float().norm(dim=-1) <= tolerance * theirs.float().norm(dim=-1)).all():
            raise Unsupported("its twin gives other numbers")
