"""The differences between `HookedTransformer` and `TransformerBridge`."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechsteer.errors import InputError, ModelError, require_choice
from mechsteer.runtime.hooks import Activation, has_foreign_hooks, is_foreign_module
from mechsteer.runtime.rows import resid_post

Tokens = Int[Tensor, "row position"]
Logits = Float[Tensor, "row position vocab"]
_signature = cache(inspect.signature)
IGNORED_CACHE = (
    "This TransformerLens ignores the key-value cache of this transformers version, so its generate writes "
    "wrong text. Use steerer.generate, load it with mechsteer.load_model, or install transformers<5.24."
)


class Call(NamedTuple):
    """A forward pass that the user began. `mask` covers cached columns too; `repeat` runs it uncached."""

    shape: tuple[int, int]
    ids: Tokens | None
    mask: Tokens | None
    n_cached: int
    repeat: Callable[[], object]
    cache: object


OnCall = Callable[[Call], None]
OnCache = Callable[[object], None]


class Wrapper:
    """One interface to the user's model. It holds no state of its own."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.n_layers: int = model.cfg.n_layers
        self.d_model: int = model.cfg.d_model
        self.n_ctx: int = model.cfg.n_ctx
        # LayerNorm subtracts the mean, so the residual's mean carries nothing and wrappers differ in it.
        self.ignores_mean = str(model.cfg.normalization_type).startswith("LN")
        self.locate()

    def locate(self) -> None:
        """The user may move or cast the model between calls."""
        embedding = self.embedding()
        self.d_vocab, self.dtype = embedding.shape[0], embedding.dtype
        self.device = torch.device("cpu") if embedding.is_meta else embedding.device

    def embedding(self) -> Float[Tensor, "vocab d_model"]:
        return self.model.W_E

    def unembedding(self) -> nn.Module:
        return self.model.unembed

    def modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    def require_layer(self, layer: int) -> None:
        if not 0 <= layer < self.n_layers:
            raise InputError(
                f"Layer {layer} is out of range: this model has layers 0 to {self.n_layers - 1}."
            )

    def point(self, name: str) -> nn.Module:
        """Resolved on each use: attaching an SAE replaces a hook point, and its output is what counts."""
        points = self.model.hook_dict
        for spelling in (name, name.replace("hook_resid_post", "hook_out")):
            for candidate in (f"{spelling}.hook_sae_output", spelling):
                if candidate in points:
                    return points[candidate]
        require_choice("hook", name, [*points, *map(resid_post, range(self.n_layers))])
        raise ModelError(f"This model has no hook point for {name}.")

    def by_position(self, name: str, activation: Activation, shape: tuple[int, int]) -> Activation:
        """`activation` as [row, position, ...], with heads split as TransformerLens shows them."""
        point = self.point(name)
        if (conversion := getattr(point, "hook_conversion", None)) is not None:
            activation = conversion.convert(activation)
        # Only TransformerLens 4 says which hooks put heads before positions.
        heads_first = is_pattern(name) or (activation.ndim == 4 and re.search(r"[._][qk]_norm", name))
        axis = getattr(point, "pos_dim", None) or (2 if heads_first else 1)
        if activation.ndim > axis and activation.shape[axis] == shape[1] and len(activation) in (1, shape[0]):
            return activation.movedim(axis, 1).expand(shape[0], *[-1] * (activation.ndim - 1))
        if len(activation) == shape[0] * shape[1]:
            return activation.unflatten(0, shape)
        raise InputError(f"The hook {name} has no value for each token, so it cannot be recorded.")

    def end_tokens(self) -> list[int]:
        return []

    def forward(self, ids: Tokens, mask: Tokens, cache: Any = None) -> Logits:
        """`ids` are the new tokens; `mask` covers the cached ones too."""
        raise NotImplementedError

    def new_cache(self, n_rows: int) -> Any:
        raise NotImplementedError

    def cached_length(self, cache: Any) -> int:
        raise NotImplementedError

    def select_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        raise NotImplementedError

    def mend_cache(self) -> contextlib.ExitStack:
        """Make the model use its key-value cache, until the result is closed."""
        return contextlib.ExitStack()

    def watch(self, on_call: OnCall, on_cache: OnCache) -> contextlib.AbstractContextManager[None]:
        """Report each of the user's forward passes before its first block runs, then the cache it fills."""
        raise NotImplementedError

    def generators(self) -> list[nn.Module]:
        """The objects whose `generate` the user may call."""
        return [self.model]


class BridgeWrapper(Wrapper):
    def embedding(self) -> Float[Tensor, "vocab d_model"]:
        return self.model.original_model.get_input_embeddings().weight

    def unembedding(self) -> nn.Module:
        return self.model.original_model.get_output_embeddings()

    def modules(self) -> list[nn.Module]:
        return list(nn.ModuleList([self.model, self.model.original_model]).modules())[1:]

    def end_tokens(self) -> list[int]:
        inner = self.model.original_model
        configs = (inner.config, getattr(inner, "generation_config", None))
        listed: list[Any] = [getattr(config, "eos_token_id", None) for config in configs]
        return [token for ends in listed for token in (ends if isinstance(ends, list | tuple) else [ends])]

    def forward(self, ids: Tokens, mask: Tokens, cache: Any = None) -> Logits:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inner = self.model.original_model
        caching = {_cache_argument(inner): cache, "use_cache": cache is not None}
        # The bridge's own forward only costs time, unless a subclass adds to it, as SAELens's does.
        if is_foreign_module(self.model) or has_foreign_hooks([self.model]):
            return self.model(ids, attention_mask=mask, position_ids=positions, **caching)
        with _fitted_chunks(inner, ids):
            return inner(input_ids=ids, attention_mask=mask, position_ids=positions, **caching).logits

    def new_cache(self, n_rows: int) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.model.original_model.config)

    def cached_length(self, cache: Any) -> int:
        return int(cache.get_seq_length())

    def select_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        cache.reorder_cache(rows)

    def mend_cache(self) -> contextlib.ExitStack:
        """transformers 5.24 renamed the cache argument, and a 3.x bridge reads only the old name."""
        stack = contextlib.ExitStack()
        if _cache_argument(self.model.original_model) == "cache":
            for module in self.modules():
                if hasattr(type(module), "_update_kv_cache"):
                    stack.enter_context(module.register_forward_pre_hook(_old_cache_name, with_kwargs=True))
        return stack

    @contextlib.contextmanager
    def watch(self, on_call: OnCall, on_cache: OnCache) -> Iterator[None]:
        inner = self.model.original_model
        argument = _cache_argument(inner)
        left_empty: weakref.WeakSet[Any] = weakref.WeakSet()

        def before(_inner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            ids = args[0] if args else kwargs.get("input_ids")
            shape = (kwargs["inputs_embeds"] if ids is None else ids).shape[:2]
            cache, mask = kwargs.get(argument, kwargs.get("past_key_values")), kwargs.get("attention_mask")
            if mask is not None and getattr(mask, "ndim", None) != 2:
                raise InputError(
                    "Steering needs a [row, position] attention mask to tell tokens from padding."
                )
            n_cached = 0 if cache is None else self.cached_length(cache)
            if cache is not None and not n_cached:
                lost_columns = mask is not None and mask.shape[1] > shape[1]
                if lost_columns or cache in left_empty:
                    raise ModelError(IGNORED_CACHE)
            uncached = {name: value for name, value in kwargs.items() if value is not cache}
            on_call(Call(shape, ids, mask, n_cached, partial(self._run_whole, args, uncached), cache))

        def after(_inner: nn.Module, _args: object, output: Any) -> None:
            if (cache := getattr(output, argument, None)) is not None:
                on_cache(cache)
                if not self.cached_length(cache):
                    left_empty.add(cache)

        with inner.register_forward_pre_hook(before, with_kwargs=True), inner.register_forward_hook(after):
            yield

    def _run_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The user's stop_at_layer must not end this pass: the bridge would take its result for theirs."""
        with contextlib.ExitStack() as stack:
            for state in (block.__dict__ for block in self.model.blocks):
                if (layer := state.get("_stop_at_layer_idx")) is not None:
                    state["_stop_at_layer_idx"] = None
                    stack.callback(state.update, _stop_at_layer_idx=layer)
            self.model.original_model(*args, **kwargs)

    def generators(self) -> list[nn.Module]:
        return [self.model, self.model.original_model]


class HookedWrapper(Wrapper):
    def forward(self, ids: Tokens, mask: Tokens, cache: Any = None) -> Logits:
        return self.model(ids, attention_mask=mask[:, -ids.shape[1] :], past_kv_cache=cache)

    def new_cache(self, n_rows: int) -> Any:
        try:
            kind = importlib.import_module(
                "transformer_lens.cache.key_value_cache"
            ).TransformerLensKeyValueCache
        except ImportError:  # 2.x
            kind = importlib.import_module("transformer_lens").HookedTransformerKeyValueCache
        cache = kind.init_cache(self.model.cfg, self.model.cfg.device, n_rows)
        # The entries are made in torch's default dtype, which would promote a bfloat16 model's keys.
        for entry in cache.entries:
            entry.past_keys = entry.past_keys.to(self.dtype)
            entry.past_values = entry.past_values.to(self.dtype)
        return cache

    def cached_length(self, cache: Any) -> int:
        return cache.entries[0].past_keys.shape[1]

    def select_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        cache.previous_attention_mask = cache.previous_attention_mask[rows]
        for entry in cache.entries:
            index = rows.to(entry.past_keys.device)
            entry.past_keys, entry.past_values = entry.past_keys[index], entry.past_values[index]

    @contextlib.contextmanager
    def watch(self, on_call: OnCall, on_cache: OnCache) -> Iterator[None]:
        # generate embeds the tokens itself and passes only the embeddings on.
        embedded: list[Tokens] = []
        blocks = list(self.model.blocks)
        expected: tuple[object, ...] = (None, None)

        def before_embedding(_embed: nn.Module, args: tuple[Any, ...]) -> None:
            embedded[:] = args[:1]

        def before_block(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            nonlocal expected
            residual, entry, mask = args[0], kwargs.get("past_kv_cache_entry"), kwargs.get("attention_mask")
            layer, shape = blocks.index(block), residual.shape[:2]
            # start_at_layer begins a pass at any block, even the one where the last pass stopped.
            if (layer, shape) != expected[:2] or not _same_mask(mask, expected[2]):
                ids = embedded.pop() if embedded and embedded[0].shape == shape else None
                n_cached = 0 if entry is None else entry.past_keys.shape[1]
                again = {key: kwargs.get(key) for key in ("attention_mask", "shortformer_pos_embed")}
                repeat = partial(self.model, residual, start_at_layer=layer, **again)
                on_call(Call(shape, ids, mask, n_cached, repeat, entry))
                if entry is not None:
                    on_cache(entry)
            expected = layer + 1, shape, mask

        with contextlib.ExitStack() as stack:
            stack.enter_context(self.model.embed.register_forward_pre_hook(before_embedding))
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(before_block, with_kwargs=True))
            yield


def _fitted_chunks(inner: Any, ids: Tokens) -> contextlib.AbstractContextManager[object]:
    """On a CPU, linear attention pads each row to chunks of 64 tokens. Any size gives the same result."""
    architecture, name = sys.modules[type(inner).__module__], "torch_chunk_gated_delta_rule"
    if not ids.is_cpu or not hasattr(architecture, name):
        return contextlib.nullcontext()
    size = math.ceil(ids.shape[1] / math.ceil(ids.shape[1] / 48))
    return patch.object(architecture, name, partial(getattr(architecture, name), chunk_size=size))


def _cache_argument(inner: Any) -> str:
    return "cache" if "cache" in _signature(type(inner).forward).parameters else "past_key_values"


def _old_cache_name(_attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {"past_key_values": kwargs["cache"], **kwargs} if "cache" in kwargs else kwargs


def _same_mask(first: Any, second: Any) -> bool:
    return first is second or (first is not None and second is not None and first.equal(second.to(first)))


@contextlib.contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[None]:
    """Switch dropout off, then give each module back the mode it had."""
    training = [state for state in map(vars, modules) if state["training"]]
    try:
        for state in training:
            state["training"] = False
        yield
    finally:
        for state in training:
            state["training"] = True


def is_pattern(hook: str) -> bool:
    return hook.endswith(("hook_pattern", "hook_attn_scores"))


def wrap(model: Any) -> Wrapper:
    if hasattr(model, "original_model"):
        return BridgeWrapper(model)
    if hasattr(model, "hook_dict") and hasattr(model, "blocks"):
        return HookedWrapper(model)
    raise ModelError(
        f"Expected a HookedTransformer or a TransformerBridge, but got {type(model).__name__}. "
        "Load one with mechsteer.load_model(name)."
    )
