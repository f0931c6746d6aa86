"""Opening whatever a path holds, and steers as the command line spells them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Option

import mechsteer as ms
from mechsteer import storage
from mechsteer.cli.options import given, parse_numbers, require_unused
from mechsteer.errors import InputError, StorageError, require_choice

Positions = Literal["all", "last", "prompt"]
Operator = Literal["add", "remove", "set", "cap", "add_keep_norm"]
Unit = Literal["gap", "norm"]
STEER_HELP = "A vector or defense. A vector can carry its own settings, as in v.safetensors@0.5,1:last:norm."
SteerFiles = Annotated[
    list[str] | None,
    Option("--steer", "-s", "--vector", "--defense", metavar="FILE[@STRENGTHS]", help=STEER_HELP),
]
_SETTINGS = {
    word: name
    for name, words in {"positions": Positions, "op": Operator, "unit": Unit}.items()
    for word in get_args(words)
}
_LOADERS = {"attack": "load_red_team"} | {
    kind: f"load_{kind}" for kind in ("vector", "sweep", "monitor", "evaluation", "defense", "hardening")
}
_PANEL = "Vectors"


def is_ours(path: Path) -> bool:
    """Told by its first bytes, so that a damaged result is not mistaken for another kind of file."""
    if not path.is_file():
        return False
    with storage.reading(path, "result"), path.open("rb") as file:
        start = file.read(256)
    return start.startswith(b'{"format": "mechsteer.') or start[8:].startswith(
        b'{"__metadata__":{"mechsteer"'
    )


def open_stored(path: Path) -> Any:
    if path.is_dir():
        return ms.load_traces(path)
    kind = storage.kind_of(path)
    if not hasattr(ms, loader := _LOADERS.get(kind, "")):
        raise StorageError(f"{path} is one part of a longer run. Give the folder of traces, or the result.")
    return getattr(ms, loader)(path)


@dataclass
class Steering:
    """Settings for each vector that carries none of its own. A defense stays as it was saved."""

    strength: Annotated[
        str | None,
        Option("--strength", "--strengths", help="In class-mean gaps, as in -1,0.5.", rich_help_panel=_PANEL),
    ] = None
    positions: Annotated[
        Positions | None, Option(help="The tokens steered.", show_default="all", rich_help_panel=_PANEL)
    ] = None
    op: Annotated[
        Operator | None, Option(help="What is done to them.", show_default="add", rich_help_panel=_PANEL)
    ] = None
    unit: Annotated[
        Unit | None,
        Option(help="norm: a share of the median token norm.", show_default="gap", rich_help_panel=_PANEL),
    ] = None
    when: Annotated[
        Path | None, Option(help="Steer only the prompts that trip this monitor.", rich_help_panel=_PANEL)
    ] = None
    transfer: Annotated[
        bool, Option("--transfer", help="Allow a vector from another model.", rich_help_panel=_PANEL)
    ] = False

    def gate(self) -> Any:
        return ms.load_monitor(self.when) if self.when else None

    def read(self, specs: Sequence[str], strengths: str = "1", **choice: Any) -> list[dict[str, list[Any]]]:
        """For each file, its steers at each strength, by a name. `choice` picks within a foreign file."""
        shared = given(positions=self.positions, op=self.op, unit=self.unit, when=self.gate())
        files, has_vector = [], False
        parsed = list(map(split_spec, specs))
        for path, own in parsed:
            clash = any(other != path and other.stem == path.stem for other, _ in parsed)
            name = str(path) if clash else path.stem
            if is_ours(path) and storage.kind_of(path) in ("defense", "hardening"):
                if own:
                    raise InputError(f"{path} is a defense, which has its own strengths. Leave out @{own}.")
                stored = open_stored(path)
                steers = getattr(stored, "defense", stored)
                files.append({name: [replace(s, transfer=s.transfer or self.transfer) for s in steers]})
                continue
            numbers, *words = own.split(":")
            for word in words:
                require_choice(f"setting after {path}@", word, _SETTINGS)
            settings = shared | {_SETTINGS[word]: word for word in words} | {"transfer": self.transfer}
            vectors, has_vector = ms.import_vectors(path, **choice), True
            files.append(
                {
                    " ".join([name, f"{size:+g}", *words]): [
                        vector.at(size, **settings) for vector in vectors
                    ]
                    for size in parse_numbers(numbers or self.strength or strengths)
                }
            )
        if not has_vector:
            require_unused("without a vector", strength=self.strength, **shared)
        return files


def split_spec(spec: str) -> tuple[Path, str]:
    name, at, settings = spec.rpartition("@")
    return (Path(name), settings) if at and not Path(spec).exists() else (Path(spec), "")


def combined(files: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    """All files at once, for each choice of their strengths."""
    return {
        ", ".join(name for name, _ in chosen): [steer for _, steers in chosen for steer in steers]
        for chosen in itertools.product(*(file.items() for file in files))
        if chosen
    }


def only(conditions: dict[str, list[Any]]) -> list[Any]:
    if len(conditions) != 1:
        raise InputError("This takes one strength for each vector, as in v.safetensors@0.5.")
    return next(iter(conditions.values()))
