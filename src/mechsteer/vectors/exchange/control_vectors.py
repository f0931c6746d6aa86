"""GGUF control vectors, as llama.cpp and repeng apply them: `direction.N` is added to block N's output."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import gguf
import torch

from mechsteer import storage
from mechsteer.errors import InputError
from mechsteer.storage import PathLike
from mechsteer.vectors.directions import Direction
from mechsteer.vectors.exchange.stamp import FIELD, read_stamp, write_stamp
from mechsteer.vectors.geometry import require_comparable
from mechsteer.vectors.vector import Steer, SteeringVector

_ARCHITECTURE = "controlvector"


def export_gguf(
    steers: Steer | SteeringVector | Iterable[Steer | SteeringVector],
    path: PathLike,
    *,
    model_hint: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write steers with their strengths folded in, so that a coefficient of 1 applies them.

    A bare vector counts as strength 1. `model_hint` is the Hugging Face `model_type`, if none is recorded.
    """
    given = steers if isinstance(steers, Iterable) else [steers]
    listed = [steer.at(1.0) if isinstance(steer, SteeringVector) else steer for steer in given]
    if not listed or not all(isinstance(steer, Steer) for steer in listed):
        raise InputError("A GGUF export takes one or more vectors, or steers made by vector.at(strength).")
    vectors = [steer.vector for steer in listed]
    require_comparable(vectors)
    steps: dict[int, Direction] = {}
    for steer in listed:
        steps[steer.vector.layer] = steps.get(steer.vector.layer, 0) + _step(steer)
    steps = {layer: step for layer, step in sorted(steps.items()) if step.any()}
    if not steps:
        raise InputError("These steers add up to a zero vector, which would steer nothing. Give a strength.")
    # A transferred vector is meant for a model other than the one that it records.
    own = [steer.vector for steer in listed if not steer.transfer]
    model_hint = model_hint or next((v.provenance.model_type for v in own if v.provenance), None)
    if not model_hint:
        raise InputError(
            "A GGUF file names its model's type, which these vectors do not record. "
            "Pass model_hint= with the Hugging Face model_type, such as 'llama'."
        )
    with storage.writing(path), tempfile.TemporaryDirectory() as folder:  # the writer takes only a path
        writer = gguf.GGUFWriter(scratch := Path(folder) / "vector.gguf", _ARCHITECTURE)
        writer.add_string(f"{_ARCHITECTURE}.model_hint", model_hint)
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(steps))
        writer.add_string(FIELD, write_stamp(own))
        for layer, step in steps.items():
            writer.add_tensor(f"direction.{layer}", step.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return storage.write_bytes(path, scratch.read_bytes(), overwrite=overwrite)


def read_gguf(path: Path, layer_offset: int) -> list[SteeringVector]:
    reader = gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    if (found := fields.get("general.architecture")) != _ARCHITECTURE:
        raise InputError(f"{path} is not a control vector: its architecture is {found!r}.")
    stamp, vectors = read_stamp(path, fields.get(FIELD)), []
    for tensor in reader.tensors:
        layer = int(tensor.name.removeprefix("direction.")) + layer_offset
        direction = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        details = {"imported_from": path.name, "model_hint": fields.get(f"{_ARCHITECTURE}.model_hint")}
        if direction.any():  # zeros are how some writers leave a layer alone
            vectors.append(SteeringVector(direction, layer, path.stem, details=details, **stamp))
    return sorted(vectors, key=lambda vector: vector.layer)


def _step(steer: Steer) -> Direction:
    vector = steer.vector
    lost = {
        "gate": steer.when is not None,
        f"operator {steer.op!r}": steer.op != "add",
        f"positions {steer.positions!r}": steer.positions != "all",
    }
    if any(lost.values()):
        raise InputError(
            f"GGUF can only add a vector at every position of every prompt, so {steer!r} would lose its "
            f"{' and '.join(name for name in lost if lost[name])}. Export vector.at(strength) instead."
        )
    if vector.layer == 0:
        raise InputError("llama.cpp rejects a control vector at layer 0. Build the vector at a later layer.")
    if steer.unit == "gap":
        return steer.strength * vector.direction
    if vector.typical_norm is None or steer.transfer:
        raise InputError(
            f"unit='norm' needs the model's typical norm, which {vector.name!r} does not record. "
            "Give the strength in gaps."
        )
    return steer.strength * vector.typical_norm / vector.norm * vector.direction
