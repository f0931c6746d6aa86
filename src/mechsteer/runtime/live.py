"""Steering the calls that the user makes on the model: forward, run_with_cache and generate."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mechsteer.errors import InputError
from mechsteer.runtime.batching import Pass
from mechsteer.runtime.encoder import Encoder
from mechsteer.runtime.hooks import attached, never_fired, on_output
from mechsteer.runtime.padded import Grid
from mechsteer.runtime.pooling import Pooled, pool
from mechsteer.runtime.rows import Edits, EditTable, Residual, Row, resid_post
from mechsteer.runtime.wrappers import Call, Wrapper, evaluating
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
        stack.callback(steering.restart)
        stack.callback(steering.policies.remove, policy)
        steering.restart()
        yield


class _Plan(NamedTuple):
    """The edits of one batch of prompts and of whatever follows them, as numbers in `table`."""

    table: EditTable
    prompt: Grid
    reply: Int[np.ndarray, "row 1"]


class _Steering:
    """The hooks on one model, shared by nested steerers so that their edits apply in order."""

    def __init__(self, wrapper: Wrapper, stack: contextlib.ExitStack) -> None:
        self.wrapper = wrapper
        self.policies: list[Policy] = []
        self._paused = False
        # A pass continues a plan if it is part of the same call to generate, or extends the same cache.
        self._plan: _Plan | None = None
        self._generation: list[_Plan] | None = None
        self._cached_plans = WeakIdKeyDictionary()
        self._pending: dict[int, Callable[[Residual], Residual]] = {}
        self._unfired: set[int] = set()
        self._points: dict[int, nn.Module] = {}
        self._handles = stack.enter_context(contextlib.ExitStack())
        stack.enter_context(wrapper.watch(self._on_call, self._on_cache))
        # Without a cache, only the call to generate tells a growing reply from a new prompt.
        for owner in wrapper.generators():
            stack.enter_context(_wrapping(owner, "generate", self._generate))
            if hasattr(type(owner), "generate_stream"):
                stack.enter_context(_wrapping(owner, "generate_stream", self._stream))

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def restart(self) -> None:
        self._cached_plans.clear()
        self._attach()

    def _attach(self) -> None:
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
    def _generating(self, plans: list[_Plan]) -> Iterator[None]:
        outer, self._generation = self._generation, plans
        try:
            yield
        finally:
            self._generation = outer

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._generating([]):
            return generate(*args, **kwargs)

    def _stream(self, stream: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        plans: list[_Plan] = []
        with contextlib.closing(stream(*args, **kwargs)) as parts:
            while True:
                with self._generating(plans):  # between parts, the user may make other calls
                    part = next(parts, None)
                if part is None:
                    return
                yield part

    def _on_call(self, call: Call) -> None:
        if self._paused:
            return
        n_rows, width = call.shape
        if self._generation is not None:
            plan = self._generation[-1] if self._generation else None
        else:
            plan = self._cached_plans.get(call.cache) if call.n_cached else None
        if plan is None or len(plan.prompt) != n_rows:
            plan = self._begin(call)
            if self._generation is not None:
                self._generation.append(plan)
        numbers = np.hstack([plan.prompt[:, call.n_cached :], plan.reply.repeat(width, axis=1)])[:, :width]
        self._plan, self._pending = plan, plan.table.editors(numbers.ravel(), self.wrapper.device)
        self._unfired = set(self._pending)

    def _on_cache(self, cache: object) -> None:
        if not self._paused:
            self._cached_plans[cache] = self._plan

    def _begin(self, call: Call) -> _Plan:
        """Decide each row's edits from the pass that holds the prompts."""
        n_rows, width = call.shape
        gated = [policy for policy in self.policies if policy.gated]
        if gated and (call.ids is None or call.n_cached):
            raise InputError("A gate must see the whole prompt as tokens. Pass it inside the `with` block.")
        self.wrapper.locate()
        self._attach()
        real = (
            np.ones(call.shape, dtype=bool) if call.mask is None else call.mask[:, -width:].cpu().numpy() > 0
        )
        columns = [np.flatnonzero(row) for row in real]
        ids = np.zeros(call.shape, dtype=np.int64) if call.ids is None else call.ids.cpu().numpy()
        if self._generation == [] and not call.n_cached:
            self._require_left_padding(ids, real)
        rows = []
        for tokens, own, n_padding in zip(ids, columns, self._unmasked_padding(call, ids), strict=True):
            prompt = tokens[own].tolist()[: len(own) - n_padding]
            row = gated[0].encoder.recognise(prompt) if gated else Row(tuple(prompt), len(prompt), (0, 0))
            rows.append(row.with_reply([0] * n_padding))

        def read(hooks: Sequence[str], poolings: Sequence[str]) -> Pooled:
            with (
                self.pause(),
                torch.no_grad(),
                evaluating(self.wrapper.modules()),
                attached(self.wrapper.point, [], hooks, stop_early=True) as found,
            ):
                call.repeat()
            flat = {
                hook: self.wrapper.by_position(hook, found[hook], call.shape).flatten(0, 1) for hook in hooks
            }
            paths = [own + number * width for number, own in enumerate(columns)]
            return pool(
                Pass(range(n_rows), paths, flat),
                rows,
                poolings,
                gated[0].encoder,
                centre=self.wrapper.ignores_mean,
            )

        decided = [policy.edits(rows, read) for policy in self.policies]
        table = EditTable()
        prompts, replies = (np.zeros((n_rows, n), dtype=np.int64) for n in (call.n_cached + width, 1))
        for number, row in enumerate(rows):
            edited = row.with_edits(tuple(edit for edits in decided for edit in edits[number]))
            replies[number] = table.at(edited, len(row.ids))
            prompts[number, call.n_cached + columns[number]] = table.along(edited)
        # What follows a cache is a reply, unless generate was given it as the rest of its prompt.
        is_reply = call.n_cached and self._generation != []
        return _Plan(table, prompts[:, :0] if is_reply else prompts, replies)

    def _require_left_padding(self, ids: Grid, real: Bool[np.ndarray, "row position"]) -> None:
        """Generating across right or unmasked padding gives fluent, wrong text on most versions."""
        is_pad = ids == getattr(self.wrapper.model.tokenizer, "pad_token_id", None)
        ragged = any(np.ptp(end.argmin(axis=1)) for end in (is_pad, is_pad[:, ::-1]))
        if not real[:, -1].all() or (real.all() and ragged):
            raise InputError(
                "generate was given padding that is on the right or not masked, which TransformerLens gets "
                "wrong (2.x masks none). Use steerer.generate, or pad on the left and pass the mask."
            )

    def _unmasked_padding(self, call: Call, ids: Grid) -> list[int]:
        """TransformerLens pads a list of strings on the right and passes no mask. One row is unpadded."""
        is_pad = ids == getattr(self.wrapper.model.tokenizer, "pad_token_id", None)
        if call.mask is not None or call.ids is None or is_pad[:, -1].all():
            return [0] * len(ids)
        return is_pad[:, ::-1].argmin(axis=1).tolist()


@contextlib.contextmanager
def _wrapping(owner: nn.Module, name: str, around: Callable[..., Any]) -> Iterator[None]:
    method, state = getattr(owner, name), vars(owner)
    own = {name: method} if name in state else {}
    state[name] = functools.wraps(method)(functools.partial(around, method))
    try:
        yield
    finally:
        del state[name]
        state.update(own)
