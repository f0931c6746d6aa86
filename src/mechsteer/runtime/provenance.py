"""Where a stored thing came from, and whether it fits the model at hand."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechsteer.errors import MismatchError
from mechsteer.runtime.encoder import Encoder
from mechsteer.runtime.hooks import has_foreign_hooks, is_foreign_module
from mechsteer.runtime.wrappers import Wrapper
from mechsteer.storage import Json, digest

_SKETCH_TOLERANCE = 0.01  # bfloat16 rounds a weight by up to 0.4%


@dataclass(frozen=True)
class Provenance:
    """A name does not identify a model, so two marks of its weights do.

    `sketch` samples a few weights in a way that survives a change of wrapper, dtype or centring. `marks`
    holds a number for every weight, and can be compared only within one `layout` of the weights.
    """

    model: str
    model_type: str | None
    wrapper: str
    n_layers: int
    d_model: int
    dtype: str
    centred: bool
    ignores_mean: bool
    chat_template: str | None
    prepends_bos: bool
    attachments: list[str]  # the user's own hooks and modules, such as an SAE
    versions: dict[str, str]
    sketch: dict[str, list[float]] = field(repr=False)
    layout: str = field(repr=False)
    marks: list[float] = field(repr=False)

    @property
    def chat(self) -> bool:
        return self.chat_template is not None

    def to_json(self) -> Json:
        return asdict(self)

    def summary(self) -> Json:
        """The parts that a person reads."""
        shown = ("model", "wrapper", "n_layers", "d_model", "dtype", "centred", "chat")
        return {name: getattr(self, name) for name in shown} | self.versions

    def same_weights(self, other: Provenance) -> bool:
        if (self.n_layers, self.d_model) != (other.n_layers, other.d_model):
            return False
        if self.layout == other.layout and not np.allclose(
            self.marks, other.marks, 0, self._noise, equal_nan=True
        ):
            return False
        pairs = [(self.sketch[name], other.sketch[name]) for name in self.sketch.keys() & other.sketch.keys()]
        return not any(np.linalg.norm(np.subtract(*pair)) > _SKETCH_TOLERANCE for pair in pairs)

    def require_same(self, other: Provenance, what: str, fix: str, settings: tuple[str, ...] = ()) -> None:
        """Raise unless `other` has the same weights, and the same value of each of `settings`."""
        if not self.same_weights(other):
            raise MismatchError(
                f"{what} was made on another model: {self._name()}, where this is {other._name()} "
                f"with different weights. {fix}"
            )
        for name in settings:
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine != theirs:
                values = "" if name == "chat_template" else f" ({mine}, now {theirs})"
                raise MismatchError(f"{what} was made with another {name} setting{values}. {fix}")

    @property
    def _noise(self) -> float:
        """Folding and centring round differently from one machine to the next."""
        return 1e-4 if self.dtype == "float32" else 2e-2

    def _name(self) -> str:
        return f"{self.model} ({self.n_layers} layers, width {self.d_model})"


@torch.no_grad()
def describe_model(wrapper: Wrapper, encoder: Encoder) -> Provenance:
    model, embedding = wrapper.model, wrapper.embedding()
    writers = {"embedding": embedding}
    for layer in {0, wrapper.n_layers // 2, wrapper.n_layers - 1}:
        with contextlib.suppress(AttributeError):  # a mixture of experts has no single matrix
            writers[f"mlp.{layer}"] = model.blocks[layer].mlp.W_out
    weights = [
        weight
        for module in wrapper.modules()
        for weight in vars(module)["_parameters"].values()
        if weight is not None and not weight.is_meta and weight.ndim > 1 and weight.numel()
    ]
    head = embedding[:256].float()
    centred = not head.is_meta and bool(head.mean(-1).abs().max() < 1e-3 * head.std())
    config = getattr(getattr(model, "original_model", None), "config", None)
    shapes = [[*weight.shape, str(weight.dtype)] for weight in weights]
    processing = [centred, bool(getattr(model, "compatibility_mode", False)), model.cfg.normalization_type]
    return Provenance(
        model=str(model.cfg.model_name),
        model_type=getattr(config, "model_type", None),
        wrapper=type(model).__name__,
        n_layers=wrapper.n_layers,
        d_model=wrapper.d_model,
        dtype=str(wrapper.dtype).removeprefix("torch."),
        centred=centred,
        ignores_mean=wrapper.ignores_mean,
        chat_template=str(encoder.tokenizer.chat_template) if encoder.chat else None,
        prepends_bos=not encoder.chat and bool(model.cfg.default_prepend_bos),
        attachments=_attachments(wrapper),
        versions=_versions(),
        sketch={name: _sketch(matrix) for name, matrix in writers.items() if _writes(matrix, wrapper)},
        layout=digest([_versions()["transformer-lens"], shapes, processing]),
        marks=[round(mark, 6) for mark in torch.stack([_mark(weight).cpu() for weight in weights]).tolist()],
    )


def _mark(weight: Float[Tensor, "..."]) -> Float[Tensor, ""]:
    """A sample from all over the weight, summed with alternating signs and scaled by its norm."""
    flat = torch.arange(0, weight.numel(), weight.numel() // 509 | 1, device=weight.device)
    sample = weight.take(flat).float()
    return (sample[::2].sum() - sample[1::2].sum()) / sample.norm().clamp(min=1e-30)


def _attachments(wrapper: Wrapper) -> list[str]:
    changed = (
        module for module in wrapper.modules() if is_foreign_module(module) or has_foreign_hooks([module])
    )
    return sorted({str(vars(module).get("name") or type(module).__name__) for module in changed})


def _writes(matrix: object, wrapper: Wrapper) -> bool:
    return isinstance(matrix, Tensor) and not matrix.is_meta and matrix.shape[1:] == (wrapper.d_model,)


def _sketch(matrix: Float[Tensor, "row d_model"]) -> list[float]:
    rows = matrix[1:17].float().cpu()
    sample = (rows - rows.mean(-1, keepdim=True))[:, :8].flatten()
    return [round(value, 5) for value in (sample / sample.norm().clamp(min=1e-30)).tolist()]


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("mechsteer", "transformer-lens", "transformers", "torch")}
