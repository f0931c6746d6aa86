"""One reader for every vector file."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mechsteer import storage
from mechsteer.errors import InputError, MechsteerError, StorageError, require_choice
from mechsteer.storage import PathLike
from mechsteer.vectors.exchange.bare import SUFFIXES, read_bare
from mechsteer.vectors.exchange.control_vectors import read_gguf
from mechsteer.vectors.exchange.course import read_course
from mechsteer.vectors.sweep import load_sweep
from mechsteer.vectors.vector import SteeringVector, load_vector

_OPTIONS = {
    "GGUF": {"layer_offset"},
    "course": {"pooling"},
    "bare tensor": {"row", "key"},
    "sweep": {"pooling"},
    "vector": set(),
}
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def import_vectors(
    path: PathLike,
    *,
    layer: int | Iterable[int] | None = None,
    row: int | None = None,
    pooling: str | None = None,
    key: str | None = None,
    layer_offset: int = 0,
) -> list[SteeringVector]:
    """The vectors that a file is meant to steer with: all of a GGUF's, the best of a course file or sweep.

    `layer` and `pooling` choose others. A bare tensor needs `layer`, the block whose output it is added to;
    `key` and `row` pick it from a dictionary or matrix. For llama.cpp's own generator pass `layer_offset=-1`.
    """
    path = Path(path)
    if not path.is_file():
        raise StorageError(f"There is no file at {path}. Check the path.")
    layers = None if layer is None else list(layer) if isinstance(layer, Iterable) else [layer]
    options = {"row": row, "pooling": pooling, "key": key, "layer_offset": layer_offset or None}
    try:
        kind = _kind(path)
        for name in sorted(name for name in options.keys() - _OPTIONS[kind] if options[name] is not None):
            raise InputError(f"{path} is a {kind} file, to which {name}= does not apply. Leave it out.")
        if kind == "course":
            return read_course(path, layers, pooling)
        if kind == "GGUF":
            return _at(layers, read_gguf(path, layer_offset), path)
        if kind == "vector":
            return _at(layers, [load_vector(path)], path)
        if kind == "sweep":
            sweep = load_sweep(path)
            pooling = pooling or sweep.best_pooling
            require_choice(f"pooling for {path.name}:", pooling, sorted({name for _, name in sweep.vectors}))
            pooled = [vector for (_, name), vector in sweep.vectors.items() if name == pooling]
            return _at([sweep.best_layer] if layers is None else layers, pooled, path)
        if layers is None or len(layers) != 1:
            raise InputError(
                f"{path} does not say which layer it belongs to. Pass one layer=N, where the vector is added "
                "to block N's output; a vector for the input of block i has layer i-1."
            )
        return [read_bare(path, layers[0], row, key)]
    except MechsteerError:
        raise
    except (*_DAMAGE, SafetensorError, zipfile.BadZipFile) as error:
        raise StorageError(
            f"{path} is truncated, damaged or not a vector file ({error}). Restore it, or make it again."
        ) from error


def _kind(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix == ".gguf":
        return "GGUF"
    if suffix == ".npz":
        with zipfile.ZipFile(path) as archive:
            return "course" if "best_layer.npy" in archive.namelist() else "bare tensor"
    if suffix == ".safetensors":
        with safe_open(path, framework="pt") as file:
            if "mechsteer" not in (file.metadata() or {}):
                return "bare tensor"
    try:
        return "sweep" if storage.kind_of(path) == "sweep" else "vector"  # ours, under any name
    except StorageError:
        require_choice(f"kind of vector file for {path.name}:", suffix, (".gguf", ".json", *SUFFIXES))
        return "course" if suffix == ".json" else "bare tensor"


def _at(layers: list[int] | None, vectors: list[SteeringVector], path: Path) -> list[SteeringVector]:
    if not vectors:
        raise InputError(f"{path} holds no direction but zero vectors, which would steer nothing.")
    by_layer = {vector.layer: vector for vector in vectors}
    for layer in layers or ():
        require_choice(f"layer for {path.name}:", layer, by_layer)
    return vectors if layers is None else [by_layer[layer] for layer in layers]
