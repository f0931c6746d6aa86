"""The course notebook's NAME.npz with NAME.json."""

from __future__ import annotations

import io
import json
import math
from pathlib import Path

import numpy as np
import torch

from mechsteer import storage
from mechsteer.errors import InputError, require_choice
from mechsteer.storage import PathLike
from mechsteer.vectors.exchange.stamp import FIELD, read_stamp, write_stamp
from mechsteer.vectors.sweep import LayerSweep
from mechsteer.vectors.vector import SteeringVector

_POOLINGS = ("mean", "last")


def export_course(source: LayerSweep | SteeringVector, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write NAME.npz and NAME.json, and return the first. What was not measured is NaN or null.

    The AUC of each layer is on validation prompts, and `best_layer_auc` on test prompts.
    """
    if isinstance(source, LayerSweep):
        sweep, best, vectors = source, source.vector, source.vectors
    elif isinstance(source, SteeringVector):
        sweep, best, vectors = None, source, {(source.layer, source.details.get("pooling", "")): source}
    else:
        raise InputError(
            "The course's files hold directions alone, and would lose a strength, gate, operator or position "
            "mode. Export a layer sweep or a vector."
        )
    facts = best.details
    if facts.get("pooling") not in _POOLINGS or best.typical_norm is None:
        raise InputError(
            "The course's files need a vector with 'mean' or 'last' pooling and a typical norm, "
            f"unlike {best.name!r}. Use export_gguf."
        )
    layers = sorted({layer for layer, pooling in vectors if pooling in _POOLINGS})
    found = {(row["layer"], row["pooling"]): float(row["auc"]) for row in sweep.layer_rows} if sweep else {}
    n_pos, n_neg = facts.get("n_positive", 0), facts.get("n_negative", 0)
    arrays = {
        "layers": np.array(layers),
        "best_layer": np.array([best.layer]),
        "n_pos": np.array([n_pos]),
        "n_neg": np.array([n_neg]),
        "typical_norm": np.array([best.typical_norm], dtype=np.float32),
        **{f"auc_{p}": np.array([found.get((layer, p), math.nan) for layer in layers]) for p in _POOLINGS},
        **{f"v_{p}_{layer}": v.direction.numpy() for (layer, p), v in vectors.items() if p in _POOLINGS},
    }
    summary = {
        "model": best.provenance.model if best.provenance else facts.get("model"),
        "dataset": best.name,
        "n_pos": n_pos,
        "n_neg": n_neg,
        "n_holdout_pos": len(sweep.projections[sweep.positive]) if sweep else 0,
        "n_holdout_neg": len(sweep.projections[sweep.negative]) if sweep else 0,
        "layers": layers,
        "best_layer": best.layer,
        "best_layer_auc": sweep.test_auc.value if sweep else None,
        "typical_norm": best.typical_norm,
        **{f"per_layer_auc_{p}": {layer: found.get((layer, p)) for layer in layers} for p in _POOLINGS},
        "best_pooling": facts["pooling"],
        "method": facts.get("method"),
        FIELD: write_stamp([best]),
    }
    np.savez(packed := io.BytesIO(), allow_pickle=False, **arrays)
    files = dict(
        zip(_pair(Path(path)), (packed.getvalue(), json.dumps(summary, indent=1).encode()), strict=True)
    )
    for file, content in files.items():  # both are checked first, so that a refusal leaves no half of a pair
        if not overwrite:
            storage.require_free(file, unless=content)
    written = [storage.write_bytes(file, content, overwrite=True) for file, content in files.items()]
    return written[0]


def read_course(path: Path, layers: list[int] | None, pooling: str | None) -> list[SteeringVector]:
    """By default the file's best layer, with the pooling that scored higher there."""
    path, beside = _pair(path)
    summary = json.loads(beside.read_bytes()) if beside.exists() else {}
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    held, best = arrays["layers"].tolist(), int(arrays["best_layer"].item())
    if summary.get("best_layer", best) != best or summary.get("layers", held) != held:
        raise InputError(f"{beside} describes other layers than {path}. Restore the pair, or move it away.")
    present = [name for name in _POOLINGS if f"v_{name}_{best}" in arrays]
    pooling = (
        pooling
        or summary.get("best_pooling")
        or max(present, key=lambda name: arrays[f"auc_{name}"][held.index(best)])
    )
    require_choice(f"pooling for {path.name}:", pooling, present)
    details = {
        "n_positive": int(arrays["n_pos"].item()),
        "n_negative": int(arrays["n_neg"].item()),
        "pooling": pooling,
        "method": summary.get("method", "mean_diff"),
        "model": summary.get("model"),
        "imported_from": path.name,
    }
    stamp, vectors = read_stamp(beside, summary.get(FIELD)), []
    for layer in [best] if layers is None else layers:
        require_choice(f"layer for {path.name}:", layer, held)
        norm = float(arrays["typical_norm"].item()) if layer == best else None  # it differs by layer
        direction = torch.tensor(arrays[f"v_{pooling}_{layer}"])
        vectors.append(
            SteeringVector(direction, layer, path.stem, None, norm, details=dict(details), **stamp)
        )
    return vectors


def _pair(path: Path) -> tuple[Path, Path]:
    name = path.stem if path.suffix.lower() in (".npz", ".json") else path.name
    arrays = path if path.suffix.lower() == ".npz" else path.with_name(f"{name}.npz")
    return arrays, path.with_name(f"{name}.json")
