"""Printing and saving. Of several processes, only the first does either."""

import contextlib
import io
import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import mechsteer as ms
from mechsteer import storage
from mechsteer.cli.results import as_json
from mechsteer.display import Tabular, is_first_process, one_line
from mechsteer.errors import InputError, StorageError, require_choice

_PANEL = "Output"


def say(message: str) -> None:
    if is_first_process():
        print(one_line(message), file=sys.stderr)


@dataclass
class Printer:
    json: Annotated[bool, Option("--json", help="Print one JSON object.", rich_help_panel=_PANEL)] = False

    def __post_init__(self) -> None:
        self._stdout = sys.stdout
        self.saved: list[Path] = []

    def show(self, result: Tabular, **more: Any) -> None:
        """`more` joins the JSON."""
        if not is_first_process():
            return
        if self.json:
            text = json.dumps(as_json(result) | as_json(more | {"saved": self.saved}), allow_nan=False)
        else:
            encoding = self._stdout.encoding or "utf-8"
            text = f"{result}\n".encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=self._stdout, flush=True)
        for path in self.saved:
            say(f"Saved {path}")


@dataclass
class Output(Printer):
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier result.", rich_help_panel=_PANEL)
    ] = False

    def claim(self, *paths: Path | None) -> None:
        """Refuse now what could not be saved after the work."""
        wanted = [path for path in paths if path and is_first_process()]
        for number, path in enumerate(wanted):
            if path.resolve() in map(Path.resolve, wanted[:number]):
                raise InputError(f"Two outputs would both go to {path}. Give each a path of its own.")
            require_writable(path.absolute().parent)
            with storage.writing(path):
                if path.is_dir():
                    raise StorageError(f"{path} is a folder. Give the path of a file.")
                if not self.overwrite:
                    storage.require_free(path)

    def save(self, path: Path | None, write: Callable[..., Path]) -> None:
        if path and is_first_process():
            self.saved.append(write(path, overwrite=self.overwrite))

    def save_plot(self, path: Path | None, plot: str, result: Tabular) -> None:
        def write(path: Path, overwrite: bool) -> Path:
            figure = getattr(ms, plot)(result)
            figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower(), dpi=150)
            return storage.write_bytes(path, image.getvalue(), overwrite=overwrite)

        self.save(path, write)


@dataclass
class Exports(Output):
    csv: Annotated[Path | None, Option(help="Also write the rows here.", rich_help_panel=_PANEL)] = None
    plot: Annotated[Path | None, Option(help="Also draw a .png, .svg or .pdf.", rich_help_panel=_PANEL)] = (
        None
    )
    report: Annotated[Path | None, Option(help="Also write an HTML page.", rich_help_panel=_PANEL)] = None

    def claim(self, *paths: Path | None) -> None:
        if self.plot:
            require_choice("extension for --plot", self.plot.suffix.lower(), (".png", ".svg", ".pdf"))
        super().claim(*paths, self.csv, self.plot, self.report)

    def export(self, result: Tabular, rows: Callable[[], Any], plot: str = "") -> None:
        self.save(
            self.csv, lambda path, overwrite: storage.write_csv(path, _spread(rows()), overwrite=overwrite)
        )
        self.save_plot(self.plot, plot, result)
        self.save(self.report, partial(write_report, results=[result]))


def write_report(path: Path, results: list[Tabular], overwrite: bool) -> Path:
    return ms.write_report(path, *results, overwrite=overwrite)


def require_writable(folder: Path) -> None:
    with storage.writing(folder):
        nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise StorageError(f"{nearest} is not a folder that can be written to. Choose another path.")


def pieces_of(out: Path) -> Path:
    """Where a long run keeps what it has finished, so that the same command resumes."""
    return out.with_name(f"{out.name}.pieces")


def discard_pieces(out: Path) -> None:
    folder = pieces_of(out)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:  # otherwise another process may still be reading them
        with contextlib.suppress(OSError):
            for piece in folder.glob("piece-*.json"):
                piece.unlink()
            shutil.rmtree(folder / ".locks")
            folder.rmdir()


def _spread(frame: Any) -> Any:
    """An estimate's interval gets two columns, so that every cell is a number."""
    for name in list(frame):
        if len(frame) and isinstance(frame[name].iloc[0], ms.Estimate):
            for end in ("high", "low"):
                ends = [getattr(value, end) for value in frame[name]]
                frame.insert(frame.columns.get_loc(name) + 1, f"{name} {end}", ends)
            frame[name] = frame[name].astype(float)
    return frame
