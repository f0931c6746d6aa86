"""Long runs in pieces that survive a crash and can be shared among processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mechsteer import storage
from mechsteer.display import progress
from mechsteer.errors import InputError
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.runtime.provenance import Provenance
from mechsteer.storage import PathLike
from mechsteer.vectors.gates import Combination, Gate, Monitor
from mechsteer.vectors.vector import Steer


def in_pieces(
    description: str,
    prompts: PromptSet,
    size: int,
    compute: Callable[[PromptSet], Sequence[Any]],
    folder: PathLike | None,
    provenance: Provenance,
    settings: object,
) -> list[Any]:
    """`compute`'s JSON value for each prompt. A stored piece is reused only if all its inputs match."""
    pieces = [prompts[start : start + size] for start in range(0, len(prompts), size)]
    done: dict[int, Sequence[Any]] = {}
    with progress(description, len(prompts)) as advance:
        if folder is None:
            for index, piece in enumerate(pieces):
                done[index] = compute(piece)
                advance(len(piece))
        else:
            run = storage.digest([provenance.to_json(), settings])
            names = [storage.digest([run, [prompt.to_json() for prompt in piece]]) for piece in pieces]
            for index, claim in storage.claim_each(Path(folder), names):
                with claim:
                    path = Path(folder) / f"piece-{names[index]}.json"
                    if not path.exists():
                        storage.write_json(path, "piece", {"values": compute(pieces[index])}, overwrite=True)
                    done[index] = storage.read_json(path, "piece")["values"]
                advance(len(pieces[index]))
    return [value for index in range(len(pieces)) for value in done[index]]


def require_resumable(steers: Sequence[Steer], provenance: Provenance, has_functions: bool) -> None:
    """A Python function can change between runs with nothing to show it, so its results are never reused."""

    def is_data(gate: Gate | None) -> bool:
        return (
            all(map(is_data, gate.gates))
            if isinstance(gate, Combination)
            else isinstance(gate, Monitor | None)
        )

    if has_functions or provenance.attachments or not all(is_data(steer.when) for steer in steers):
        raise InputError(
            "A run with your own hooks, modules or functions cannot be resumed, since a change to them would "
            "go unseen. Leave out `to=`, and save the result."
        )
