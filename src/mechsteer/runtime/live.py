"""Steering the calls that the user makes on the model: forward, run_with_cache and generate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from mechsteer.errors import InputError
from mechsteer.runtime.batching import Pass
from mechsteer.runtime.encoder import Encoder
from mechsteer.runtime.hooks import attached, never_fired, on_output
from mechsteer.runtime.pooling import Pooled, pool
from mechsteer.runtime.rows import Edits, EditTable, Residual, Row, resid_post
from mechsteer.runtime.wrappers import Call, Wrapper
from mechsteer.storage import Json

# (hooks, poolings) -> the unsteered activations of the rows being decided on
Read = Callable[[tuple[str, ...], tuple[str, ...]], Pooled]


class Policy(Protocol):
    """Decides which edits each row gets."""

    layers: set[int]
    gated: bool
    encoder: Encoder

    def edits(self, rows: Sequence[Row], read: Read) -> list[Edits]: ...
    def describe(self) -> list[Json]: ...


_steered_models: dict[int, _Steering] = {}


def active_policies(wrapper: Wrapper) -> list[Policy]:
    steering = _steered_models.get(id(wrapper.model))
    return list(steering.policies) if steering else []


@contextlib.contextmanager
def paused(wrapper: Wrapper) -> Iterator[None]:
    steering = _steered_models.get(id(wrapper.model))
    with steering.pause() if steering else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def steered(wrapper: Wrapper, policy: Policy) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        key = id(wrapper.model)
        if key not in _steered_models:
            _steered_models[key] = _Steering(wrapper, stack)
            stack.callback(_steered_models.pop, key)
        steering = _steered_models[key]
        steering.policies.append(policy)
        stack.callback(steering.attach)
        stack.callback(steering.policies.remove, policy)
        steering.attach()
        yield


class _Steering:
    """The hooks on one model, shared by nested steerers so that their edits apply in order."""

    def __init__(self, wrapper: Wrapper, stack: contextlib.ExitStack) -> None:
        self.wrapper = wrapper
        self.policies: list[Policy] = []
        self._paused = self._generating = False
        self._table = EditTable()
        self._prompt_numbers = np.zeros((0, 0), dtype=np.int64)
        self._reply_numbers = np.zeros((0, 1), dtype=np.int64)
        self._pending: dict[int, Callable[[Residual], Residual]] = {}
        self._unfired: set[int] = set()
        self._points: dict[int, nn.Module] = {}
        self._handles = stack.enter_context(contextlib.ExitStack())
        stack.enter_context(wrapper.watch(self._on_call))
        for owner in wrapper.generators():
            stack.enter_context(self._marking_generation(owner))

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def attach(self) -> None:
        """Put the hooks where the steered points are now: an SAE may have replaced one since."""
        layers = {layer for policy in self.policies for layer in policy.layers}
        points = {layer: self.wrapper.point(resid_post(layer)) for layer in layers}
        if points == self._points:
            return
        self._handles.close()
        self._points = points
        for layer, point in points.items():
            self._handles.enter_context(on_output(point, functools.partial(self._edit, layer), first=True))
            block = self.wrapper.model.blocks[layer]
            self._handles.enter_context(
                block.register_forward_hook(lambda *_, layer=layer: self._check(layer))
            )

    def _edit(self, layer: int, residual: Residual) -> Residual | None:
        if self._paused:
            return None
        self._unfired.discard(layer)
        return self._pending[layer](residual) if layer in self._pending else None

    def _check(self, layer: int) -> None:
        if not self._paused and layer in self._unfired:
            raise never_fired([resid_post(layer)])

    @contextlib.contextmanager
    def _marking_generation(self, owner: nn.Module) -> Iterator[None]:
        """Without a cache, only the call to `generate` tells a growing reply from a new prompt."""
        generate, state = owner.generate, vars(owner)
        had_own = "generate" in state

        @functools.wraps(generate)  # type: ignore[arg-type]
        def marked(*args: Any, **kwargs: Any) -> Any:
            was_generating, self._generating = self._generating, True
            self._prompt_numbers = self._prompt_numbers[:0]
            try:
                return generate(*args, **kwargs)  # type: ignore[operator]
            finally:
                self._generating = was_generating

        state["generate"] = marked
        try:
            yield
        finally:
            state.pop("generate")
            if had_own:
                state["generate"] = generate

    def _on_call(self, call: Call) -> None:
        if self._paused:
            return
        n_rows, width = call.shape
        known = len(self._prompt_numbers) == n_rows
        if not known or not (call.n_cached or self._generating):
            self._begin(call)
        reply = np.repeat(self._reply_numbers, width, axis=1)
        numbers = np.hstack([self._prompt_numbers[:, call.n_cached :], reply])[:, :width]
        self._pending = self._table.editors(numbers.ravel(), self.wrapper.device)
        self._unfired = set(self._pending)

    def _begin(self, call: Call) -> None:
        """Decide each row's edits from the pass that holds the prompts."""
        n_rows, width = call.shape
        gated = [policy for policy in self.policies if policy.gated]
        if gated and (call.ids is None or call.n_cached):
            raise InputError("A gate must see the whole prompt as tokens. Pass it inside the `with` block.")
        self.attach()
        real = (
            np.ones(call.shape, dtype=bool) if call.mask is None else call.mask[:, -width:].cpu().numpy() > 0
        )
        columns = [np.flatnonzero(row) for row in real]
        ids = np.zeros(call.shape, dtype=np.int64) if call.ids is None else call.ids.cpu().numpy()
        rows = []
        for tokens, own, n_padding in zip(ids, columns, self._unmasked_padding(call, ids), strict=True):
            prompt = tokens[own].tolist()[: len(own) - n_padding]
            row = gated[0].encoder.recognise(prompt) if gated else Row(tuple(prompt), len(prompt), (0, 0))
            rows.append(row.with_reply([0] * n_padding))

        def read(hooks: Sequence[str], poolings: Sequence[str]) -> Pooled:
            with (
                self.pause(),
                torch.no_grad(),
                attached(self.wrapper.point, [], hooks, stop_early=True) as found,
            ):
                call.repeat()
            flat = {
                hook: self.wrapper.by_position(hook, found[hook], call.shape).flatten(0, 1) for hook in hooks
            }
            paths = [own + number * width for number, own in enumerate(columns)]
            return pool(Pass(range(n_rows), paths, flat), rows, poolings, centre=self.wrapper.ignores_mean)

        decided = [policy.edits(rows, read) for policy in self.policies]
        self._table = EditTable()
        self._prompt_numbers = np.zeros((n_rows, 0 if call.n_cached else width), dtype=np.int64)
        self._reply_numbers = np.zeros((n_rows, 1), dtype=np.int64)
        for number, row in enumerate(rows):
            edited = row.with_edits(tuple(edit for edits in decided for edit in edits[number]))
            self._reply_numbers[number] = self._table.at(edited, len(row.ids))
            if not call.n_cached:
                self._prompt_numbers[number, columns[number]] = self._table.along(edited)

    def _unmasked_padding(self, call: Call, ids: Any) -> list[int]:
        """TransformerLens pads a list of strings on the right and passes no mask. One row is unpadded."""
        is_pad = ids == getattr(self.wrapper.model.tokenizer, "pad_token_id", None)
        if call.mask is not None or call.ids is None or is_pad[:, -1].all():
            return [0] * len(ids)
        return is_pad[:, ::-1].argmin(axis=1).tolist()
