"""Recording activations."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mechsteer import storage
from mechsteer.display import progress
from mechsteer.errors import InputError, ModelError, require_choice
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime import live
from mechsteer.runtime.batching import in_batches
from mechsteer.runtime.pooling import NORM, POOLINGS, require_poolable
from mechsteer.runtime.rows import Row, layer_of, resid_post
from mechsteer.runtime.runner import Runner
from mechsteer.runtime.wrappers import is_pattern
from mechsteer.storage import PathLike
from mechsteer.traces.shards import Recording, Shard, Tensors, is_ragged, pack, read_one
from mechsteer.traces.store import TraceStore
from mechsteer.traces.trace_set import TraceSet

_SHARD_PROMPTS = 256
_SHARD_VALUES = 2**25


class ActivationLogger:
    """Records `hook_resid_post` at `layers` and any named `hooks`; by default, every layer.

    `chat=None` uses the chat template when the tokenizer has one.
    """

    def __init__(
        self,
        model: Any,
        *,
        layers: Iterable[int] | int | None = None,
        hooks: Iterable[str] | str | None = None,
        pooling: Iterable[str] | str = ("mean", "last"),
        chat: bool | None = None,
    ) -> None:
        self._model, self._chat = model, chat
        wrapper = Runner(model, chat).wrapper
        default = range(wrapper.n_layers) if hooks is None else ()
        layers = [operator.index(layer) for layer in _several(default if layers is None else layers)]
        names = [*map(resid_post, layers), *_several(() if hooks is None else hooks)]
        self.hooks, self.poolings = tuple(dict.fromkeys(names)), tuple(dict.fromkeys(_several(pooling)))
        if not self.hooks or not self.poolings:
            raise InputError("There is nothing to record. Give at least one layer or hook, and one pooling.")
        for layer in (*layers, *map(layer_of, self.hooks)):
            wrapper.require_layer(layer or 0)
        for hook in self.hooks:
            wrapper.point(hook)
        for name in self.poolings:
            require_choice("pooling", name, POOLINGS)

    def record(self, prompts: Prompts, to: PathLike | None = None) -> TraceSet:
        """The traces of `prompts`, in order. With `to` they are kept in that folder, which may hold more.

        What the folder already holds is not computed again, and processes that share it share the work.
        """
        prompts = PromptSet(prompts)
        if not prompts:
            raise InputError("There are no prompts to record.")
        prompts.require_one_label_each()
        runner = Runner(self._model, self._chat)
        policies = live.active_policies(runner.wrapper)
        for policy in policies:
            if policy.gated and policy.encoder.chat != runner.encoder.chat:
                raise InputError(
                    f"The active gate reads prompts with chat={policy.encoder.chat}. Record with that."
                )
        rows = runner.encoder.encode(prompts, responses="response" in self.poolings)
        require_poolable(rows, self.poolings)
        steering = [steer for policy in policies for steer in policy.describe()]
        recording = Recording(self.hooks, self.poolings, runner.provenance, steering)
        keys = [prompt.content_key for prompt in prompts]
        chunks = self._chunks(rows, keys, runner.wrapper.d_model)

        def compute(chunk: Sequence[int]) -> Tensors:
            edited = runner.edited([rows[number] for number in chunk], policies)
            return pack(runner.read(edited, self.hooks, (*self.poolings, NORM)))

        def checked(chunk: Sequence[int], tensors: Tensors) -> Tensors:
            advance(len(chunk))
            return _require_finite(
                {name: tensor.cpu() for name, tensor in tensors.items()}, recording, prompts, chunk
            )

        with runner.job(self.hooks), progress("Recording", len(set(keys))) as advance:
            if to is None:
                shards = [Shard(checked(chunk, compute(chunk))) for chunk in chunks]
                places = {keys[n]: (i, row) for i, chunk in enumerate(chunks) for row, n in enumerate(chunk)}
                return TraceSet(prompts, recording, shards, np.array([places[key] for key in keys]))
            if not Path(to).exists():  # so that a broken model or a silent hook leaves no folder behind
                short = Row(rows[0].ids[:2], min(2, len(rows[0].ids)), (0, 0))
                trial = Recording(self.hooks, ("last",), recording.provenance, [])
                _require_finite(pack(runner.read([short], self.hooks, ("last", NORM))), trial, prompts, [0])
            store = TraceStore.for_writing(Path(to).absolute(), recording, prompts)
            _fill(store, prompts, keys, chunks, compute, checked, advance)
        return store.traces(prompts, keys)

    def _chunks(self, rows: Sequence[Row], keys: Sequence[str], d_model: int) -> list[list[int]]:
        """Distinct prompts in token order: shared beginnings meet, and every process agrees."""
        first = {key: number for number, key in reversed(list(enumerate(keys)))}
        order = sorted(first.values(), key=lambda number: (rows[number].ids, keys[number]))
        n_ragged = sum(is_ragged(hook, pooling) for hook in self.hooks for pooling in self.poolings)

        def cost(_chunk: Sequence[int], number: int) -> float:
            return max(_SHARD_VALUES / _SHARD_PROMPTS, n_ragged * len(rows[number].ids) * d_model)

        chunks: list[list[int]] = []
        in_batches(order, cost, _SHARD_VALUES, chunks.append)
        return chunks


def _fill(
    store: TraceStore,
    prompts: PromptSet,
    keys: Sequence[str],
    chunks: Sequence[Sequence[int]],
    compute: Callable[[Sequence[int]], Tensors],
    checked: Callable[[Sequence[int], Tensors], Tensors],
    advance: Callable[[int], object],
) -> None:
    """One shard is copied and written while the next is computed."""

    def write(chunk: list[int], tensors: Tensors, claim: contextlib.ExitStack) -> None:
        with claim:
            store.write(prompts.take(chunk), checked(chunk, tensors))

    names = [storage.digest([keys[number] for number in chunk]) for chunk in chunks]
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for index, claim in storage.claim_each(store.folder, names):
            with claim:
                store.refresh()
                missing = [number for number in chunks[index] if keys[number] not in store]
                advance(len(chunks[index]) - len(missing))
                if missing:
                    tensors = compute(missing)
                    if writing:
                        writing.result()
                    writing = writer.submit(write, missing, tensors, claim.pop_all())
        if writing:
            writing.result()
    store.refresh()


def _require_finite(
    tensors: Tensors, recording: Recording, prompts: Sequence[Prompt], chunk: Sequence[int]
) -> Tensors:
    for hook, pooling in recording.columns:
        # Masked attention scores are rightly minus infinity.
        def is_broken(values: Any, hook: str = hook) -> bool:
            return bool(values.isnan().any() if is_pattern(hook) else not values.abs().max().isfinite())

        if is_broken(tensors[f"{hook}/{pooling}"]):
            rows = (
                n
                for row, n in enumerate(chunk)
                if is_broken(read_one(tensors.__getitem__, hook, pooling, row))
            )
            number = next(rows)
            raise ModelError(
                f"The activations at {hook} are NaN or infinite for row {number} "
                f"({prompts[number].excerpt}). Check the model's weights and hooks; "
                "if it is in float16, use bfloat16 or float32."
            )
    return tensors


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
