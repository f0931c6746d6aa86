"""One offline HTML file."""

from __future__ import annotations

import base64
import hashlib
import io
import warnings
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import matplotlib
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from mechsteer import storage
from mechsteer.display import Tabular, cell
from mechsteer.errors import InputError
from mechsteer.report.sections import sections_of
from mechsteer.storage import PathLike


def write_report(path: PathLike, *results: Tabular, overwrite: bool = False) -> Path:
    """Write the plots, tables, provenance and replies of `results` as one page that needs no network."""
    if isinstance(path, Tabular) or not results:
        raise InputError('A report needs a path and then results, as in write_report("report.html", result).')
    style, script = _asset("page.css"), _asset("replies.js")
    # Should some text ever get past the escaping, the browser will still run and fetch nothing for it.
    policy = (
        f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(cell=cell, image=_image)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string(_asset("page.html")).render(
        sections=sections_of(results), style=style, script=script, policy=policy, version=version("mechsteer")
    )
    return storage.write_bytes(path, page.encode(errors="replace"), overwrite=overwrite)


def _asset(name: str) -> str:
    return files("mechsteer.report").joinpath(f"templates/{name}").read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _image(figure: Figure) -> str:
    """The browser sets the text, so any script shows. With no date or random ids, a rerun writes the same."""
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "page"}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
