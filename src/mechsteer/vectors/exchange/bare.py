"""Tensors that say nothing of their layer: a saved direction, a stack of them, an SAE's decoder."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from mechsteer.errors import InputError, require_choice
from mechsteer.vectors.vector import SteeringVector

SUFFIXES = (".pt", ".pth", ".npy", ".npz", ".safetensors")
_DECODER = "W_dec"  # [feature, d_model] in SAELens, sparsify and Gemma Scope


def read_bare(path: Path, layer: int, row: int | None, key: str | None) -> SteeringVector:
    tensors = _load(path)
    if key is None and len(tensors) > 1 and _DECODER not in tensors:
        raise InputError(f"{path} holds several tensors: {', '.join([*tensors][:12])}. Name one with key=.")
    if key is None:
        key = _DECODER if _DECODER in tensors else next(iter(tensors))
    require_choice(f"key for {path.name}:", key, tensors)
    tensor = torch.as_tensor(tensors[key])
    if key == "decoder.weight":  # a linear layer keeps its features in columns
        tensor = tensor.T
    tensor = tensor.squeeze()
    if not tensor.is_floating_point() or tensor.ndim not in (1, 2):
        raise InputError(f"{path} holds {tensor.dtype} of shape {list(tensor.shape)}, which is no direction.")
    rows = torch.atleast_2d(tensor)
    if row is None and len(rows) > 1:
        raise InputError(f"{path} holds {len(rows)} rows of width {rows.shape[1]}. Pick one with row=.")
    if not 0 <= (row or 0) < len(rows):
        raise InputError(f"Row {row} is out of range: {path} has rows 0 to {len(rows) - 1}.")
    name = path.stem if row is None else f"{path.stem}[{row}]"
    return SteeringVector(rows[row or 0], layer, name, details={"imported_from": path.name})


def _load(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    content: Any
    if suffix == ".safetensors":
        content = load_file(path)
    elif suffix == ".npy":
        content = np.load(path, allow_pickle=False)
    elif suffix == ".npz":
        with np.load(path, allow_pickle=False) as file:
            content = dict(file)
    else:
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's own message advises unpickling
            raise InputError(
                f"{path} is damaged or holds Python objects, which could run code and are never loaded. "
                "Save the tensor alone."
            ) from error
    named = content if isinstance(content, Mapping) else {"tensor": content}
    tensors = {str(name): value for name, value in named.items() if isinstance(value, Tensor | np.ndarray)}
    if not tensors:
        raise InputError(f"{path} holds no tensor. Save the direction alone, or in a flat dictionary.")
    return tensors
