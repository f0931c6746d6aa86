"""A second Hugging Face model that shares a bridge's weights, and whose attention we supply.

A bridge makes four times the module calls of the model inside it and cannot attend over a prefix tree.
The twin is the architecture's own code, so nothing here is written for one family of models.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechsteer.runtime.hooks import Activation, HookFn, attached
from mechsteer.runtime.matmul import FastLinear
from mechsteer.runtime.rows import layer_of
from mechsteer.runtime.tree import Keys, Queries

# (layer, query, key, value, scale, sliding window)
Attend = Callable[[int, Queries, Keys, Keys, float | None, int | None], Queries]
_ATTENTION = "mechsteer"
_BOOKKEEPING = {
    "position_ids",
    "use_cache",
    "is_causal",
    "cache_position",
    "output_attentions",
    "return_dict",
}


class Unsupported(Exception):
    """This architecture cannot be run as a twin."""


class Twin:
    def __init__(self, bridge: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, _attention)
        inner = bridge.original_model
        config = copy.deepcopy(inner.config)
        if not set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}:
            raise Unsupported("it has layers that are not attention")
        config.output_attentions = config.output_hidden_states = False
        config._attn_implementation = _ATTENTION
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            self._model = type(inner)(config).eval()

        named = [
            *inner.named_parameters(remove_duplicate=False),
            *inner.named_buffers(remove_duplicate=False),
        ]
        tensors = {name.replace("._original_component", ""): tensor for name, tensor in named}
        for path, module in self._model.named_modules():
            for slots in (module._parameters, module._buffers):
                for name, own in list(slots.items()):
                    key = f"{path}.{name}".lstrip(".")
                    slots[name] = tensors.get(key) if own is None else tensors[key]  # a bridge adds biases
        self.weights = list(self._model.parameters())
        self._blocks = self._model.get_submodule(bridge.blocks[0].name.rpartition(".")[0])
        self._state: dict[str, Any] = {}  # what the running pass attends and multiplies with
        self._running = threading.Lock()
        for layer, block in enumerate(self._blocks):
            for module in block.modules():
                module.mechsteer_layer, module.mechsteer_state = layer, self._state
        for module in self._model.modules():
            if type(module) is nn.Linear or type(module).__name__ == "Conv1D":
                module.forward = partial(_linear, module, self._state)

        sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        self.window = getattr(config, "sliding_window", None) if sliding else None

    def forward(
        self,
        tokens: Int[Tensor, " token"],
        positions: Int[Tensor, " token"],
        attend: Attend,
        linear: FastLinear,
        edits: Sequence[tuple[str, HookFn]],
        hooks: Sequence[str] = (),
        n_skipped: int = 0,
        logits_to_keep: Int[Tensor, " wanted"] | int = 0,
    ) -> tuple[dict[str, Activation], Float[Tensor, "token vocab"] | None]:
        """Give `hooks` or, without any, logits. The first `n_skipped` blocks pass their input on."""
        logits = None
        self._running.acquire()
        try:
            self._state.update(attend=attend, linear=linear)
            for block in self._blocks[:n_skipped]:
                block.forward = _pass_on
            with attached(lambda name: self._blocks[layer_of(name)], edits, hooks, stop_early=True) as found:
                logits = self._model(
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    use_cache=False,
                    logits_to_keep=logits_to_keep,
                ).logits[0]
        finally:
            self._state.clear()
            for block in self._blocks[:n_skipped]:
                vars(block).pop("forward", None)
            self._running.release()
        return {hook: activation[0] for hook, activation in found.items()}, logits


def _pass_on(residual: Activation, *_args: object, **_kwargs: object) -> Activation:
    return residual


def _linear(module: Any, state: dict[str, Any], inputs: Activation) -> Activation:
    return state["linear"](
        inputs, module.weight if type(module) is nn.Linear else module.weight.T, module.bias
    )


def _attention(
    module: Any,
    query: Float[Tensor, "1 head token d_head"],
    key: Float[Tensor, "1 kv_head token d_head"],
    value: Float[Tensor, "1 kv_head token d_head"],
    attention_mask: object,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[Float[Tensor, "1 token head d_head"], None]:
    if unknown := [name for name, given in others.items() if given is not None and name not in _BOOKKEEPING]:
        raise Unsupported(f"its attention takes {', '.join(unknown)}")
    heads = (part[0].transpose(0, 1) for part in (query, key, value))
    return module.mechsteer_state["attend"](module.mechsteer_layer, *heads, scaling, sliding_window)[
        None
    ], None
