"""A block of traces, in memory or in one safetensors file."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

from mechsteer import storage
from mechsteer.runtime.pooling import NORM, RAGGED, Pooled
from mechsteer.runtime.provenance import Provenance
from mechsteer.runtime.wrappers import is_pattern
from mechsteer.storage import Json

KIND = "trace-shard"
Tensors = Mapping[str, Shaped[Tensor, "..."]]


@dataclass(frozen=True)
class Recording:
    """What was recorded, and how. `steering` lists the steers that were active."""

    hooks: tuple[str, ...]
    poolings: tuple[str, ...]
    provenance: Provenance
    steering: list[Json]

    def to_json(self) -> Json:
        return {**vars(self), "provenance": self.provenance.to_json()}

    @classmethod
    def from_json(cls, body: Json) -> Recording:
        return cls(
            tuple(body["hooks"]), tuple(body["poolings"]), Provenance(**body["provenance"]), body["steering"]
        )

    @property
    def own_code(self) -> list[str]:
        """The user's hooks, modules and gate functions, of which nothing is recorded but the name."""
        return [*self.provenance.attachments, *re.findall(r'"function": "(.*?)"', json.dumps(self.steering))]

    @property
    def columns(self) -> list[tuple[str, str]]:
        pairs = [(hook, pooling) for hook in self.hooks for pooling in (*self.poolings, NORM)]
        return [(hook, pooling) for hook, pooling in pairs if pooling != NORM or not is_pattern(hook)]


def is_ragged(hook: str, pooling: str) -> bool:
    return pooling in RAGGED or is_pattern(hook)


def pack(pooled: Pooled) -> Tensors:
    """One tensor for each hook and pooling. Values whose shape varies are flattened, beside their shapes."""
    tensors = {}
    for (hook, pooling), values in pooled.items():
        if is_ragged(hook, pooling):
            tensors[f"{hook}/{pooling}"] = torch.cat([value.flatten() for value in values])
            tensors[f"{hook}/{pooling}/shapes"] = torch.tensor([value.shape for value in values])
        else:
            tensors[f"{hook}/{pooling}"] = torch.stack(values)
    return tensors


@dataclass(frozen=True)
class Shard:
    source: Path | Tensors

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[str], Any]]:
        """Gives a function from a tensor's name to something that can be sliced. Closing frees the pages."""
        if isinstance(self.source, Path):
            with storage.open_tensors(self.source, KIND) as file:
                yield file.get_slice
        else:
            yield self.source.__getitem__


def read_one(get: Callable[[str], Any], hook: str, pooling: str, row: int) -> Shaped[Tensor, "..."]:
    name = f"{hook}/{pooling}"
    if not is_ragged(hook, pooling):
        return get(name)[row : row + 1][0].clone()
    shapes = get(f"{name}/shapes")[: row + 1]
    end, size = int(shapes.prod(1).sum()), int(shapes[row].prod())
    return get(name)[end - size : end].view(*shapes[row].tolist()).clone()
