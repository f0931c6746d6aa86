"""What a steer does to one token's residual."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from mechsteer.runtime.rows import Residual
from mechsteer.vectors.directions import Direction, centred
from mechsteer.vectors.vector import Steer


def operator(steer: Steer, step: Direction, ignores_mean: bool) -> Callable[[Residual], Residual]:
    """`step` is the vector times the strength. Projections count from the negative class's mean."""
    axis = torch.nn.functional.normalize(centred(steer.vector.direction, ignores_mean), dim=0)
    origin = 0 if steer.vector.origin is None else steer.vector.origin
    target = float(axis @ (origin + step))

    @cache
    @torch.inference_mode(False)  # a copy made during generate must still serve a pass with gradients
    def on(device: torch.device) -> tuple[Direction, Direction]:
        return step.to(device), axis.to(device)

    def add(residual: Residual) -> Residual:
        return residual + on(residual.device)[0].to(residual.dtype)

    def add_keep_norm(residual: Residual) -> Residual:
        whole = residual.float()
        before, after = (centred(part, ignores_mean) for part in (whole, whole + on(residual.device)[0]))
        scale = before.norm(dim=-1, keepdim=True) / after.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        return (whole - before + after * scale).to(residual.dtype)

    def move_projection(residual: Residual) -> Residual:
        whole, unit = residual.float(), on(residual.device)[1]
        projection = (whole @ unit)[..., None]
        change = -steer.strength * projection if steer.op == "remove" else target - projection
        return (whole + (change.clamp(max=0) if steer.op == "cap" else change) * unit).to(residual.dtype)

    return {"add": add, "add_keep_norm": add_keep_norm}.get(steer.op, move_projection)
