"""Working with what is stored: report, show and export."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mechsteer as ms
from mechsteer.cli.models import Loader
from mechsteer.cli.options import Seed, given, parse_layers, require_unused
from mechsteer.cli.output import Output, Printer, write_report
from mechsteer.cli.results import Listing, with_attribution
from mechsteer.cli.sources import SOURCES_HELP, Reader, is_named
from mechsteer.cli.stored import STEER_HELP, Steering, combined, is_ours, only, open_stored
from mechsteer.display import Tabular
from mechsteer.errors import InputError, require_choice
from mechsteer.prompts.prompt_set import PromptSet

_PANEL = "Reading another tool's file"
_FIRST_PROMPTS = 5


def report(
    results: Annotated[list[Path], Argument(help="Saved results, in the order to show them.")],
    output: Output,
    out: Annotated[Path, Option("--out", "-o", help="The page.")] = Path("report.html"),
) -> None:
    """Write one offline HTML page of plots, tables and replies."""
    output.claim(out)
    output.save(out, partial(write_report, results=list(map(open_stored, results))))
    output.show(Listing("report", {f"A report of {', '.join(map(str, results))}": []}))


def show(
    source: Annotated[str, Argument(help="Anything saved, a vector file, or a source of prompts.")],
    reader: Reader,
    loader: Loader,
    printer: Printer,
    tokens: Annotated[
        str | None, Option(metavar="TEXT", help="With a monitor or defense, score each token of this prompt.")
    ] = None,
    scored: Annotated[
        list[str] | None,
        Option("--prompts", metavar="SOURCE", help=f"With a monitor or defense, score these. {SOURCES_HELP}"),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Print a saved result, a folder of traces or a prompt file, or what a monitor makes of a prompt."""
    path = Path(source)
    if tokens is not None or scored:
        prompts = reader.read(scored, seed) if scored else None
        return printer.show(_scores(open_stored(path), tokens, prompts, loader))
    require_unused("without --tokens or --prompts", **vars(loader))
    if is_ours(path) or (path.is_dir() and not is_named(source)):
        require_unused("to a saved result", **vars(reader))
        stored = open_stored(path)
        return printer.show(with_attribution(stored) if isinstance(stored, ms.Evaluation) else stored)
    is_course = path.suffix == ".json" and path.with_suffix(".npz").exists()
    if is_course or path.suffix.lower() in (".gguf", ".npz", ".safetensors"):
        return printer.show(_vectors(ms.import_vectors(path)))
    printer.show(_prompts(reader.read([source], seed)))


def export(
    files: Annotated[list[str], Argument(help=f"{STEER_HELP} Or a sweep, or another tool's file.")],
    out: Annotated[Path, Option("--out", "-o", help="A .gguf, the course's .npz, or our .safetensors.")],
    steering: Steering,
    output: Output,
    model_hint: Annotated[str | None, Option(help="For GGUF, the model_type, such as llama.")] = None,
    layers: Annotated[
        str | None, Option("--layer", "--layers", help="Needed for a bare tensor.", rich_help_panel=_PANEL)
    ] = None,
    pooling: Annotated[str | None, Option(help="In a sweep or course file.", rich_help_panel=_PANEL)] = None,
    key: Annotated[str | None, Option(help="A tensor's name in the file.", rich_help_panel=_PANEL)] = None,
    row: Annotated[int | None, Option(help="A row of a matrix.", rich_help_panel=_PANEL)] = None,
    layer_offset: Annotated[
        int | None, Option(help="-1 for a GGUF from llama.cpp's generator.", rich_help_panel=_PANEL)
    ] = None,
) -> None:
    """Convert vectors to or from other tools' files. As .safetensors, steers are saved as a defense."""
    suffix = out.suffix.lower()
    require_choice("extension for --out", suffix, (".gguf", ".npz", ".safetensors"))
    if suffix != ".gguf":
        require_unused(f"to a {suffix} file", model_hint=model_hint)
    output.claim(out, out.with_suffix(".json") if suffix == ".npz" else None)
    choice = given(layer=parse_layers(layers), pooling=pooling, key=key, row=row, layer_offset=layer_offset)
    steers = only(combined(steering.read(files, **choice)))
    path, result = Path(files[0]), ms.Defense(steers)
    if len(steers) == 1 and steering == Steering() and path.exists():  # no strength or setting to keep
        stored = open_stored(path) if is_ours(path) and not choice else None
        whole = isinstance(stored, ms.Defense | ms.Hardening) or (suffix == ".npz" and stored)
        result = getattr(stored, "defense", stored) if whole else steers[0].vector
    if suffix == ".gguf":
        output.save(out, partial(ms.export_gguf, steers, model_hint=model_hint))
    else:
        output.save(out, partial(ms.export_course, result) if suffix == ".npz" else result.save)
    output.show(result)


def _vectors(vectors: list[Any]) -> Tabular:
    rows = [{"name": vector.name, "layer": vector.layer, "norm": vector.norm} for vector in vectors]
    return Listing("vectors", {"Steering vectors": rows}, vectors=vectors)


def _prompts(prompts: PromptSet) -> Tabular:
    counts = Counter((prompt.label, prompt.category or "") for prompt in prompts)
    rows = [{"label": key[0], "category": key[1] or None, "n": n} for key, n in sorted(counts.items())]
    first = [{"label": prompt.label, "text": prompt.excerpt} for prompt in prompts[:_FIRST_PROMPTS]]
    tables = {f"{len(prompts)} prompts, {len(prompts.distinct())} distinct": rows, "The first": first}
    return Listing("prompts", tables, n=len(prompts), counts=rows, prompts=[p.to_json() for p in prompts])


def _scores(stored: Any, text: str | None, prompts: PromptSet | None, loader: Loader) -> Tabular:
    from mechsteer.steering.policy import vectors_of

    require_unused("to a monitor, which reads prompts as it was fitted to", chat=loader.chat)
    stored, asked = getattr(stored, "defense", stored), PromptSet(() if text is None else text)
    monitors = [stored] if isinstance(stored, ms.Monitor) else getattr(stored, "monitors", [])
    if not monitors:
        raise InputError("--tokens and --prompts need a monitor, or a defense that has one.")
    model = loader.load(vectors_of(stored) if isinstance(stored, ms.Defense) else stored.vectors)
    tables, fields = {}, []
    for number, monitor in enumerate(monitors, start=1):
        name = f"Monitor {number}" if len(monitors) > 1 else "Monitor"
        scores = {"prompts": ms.score_prompts(model, monitor, asked + (prompts or ()))}
        tables[f"{name}, threshold {monitor.threshold:.3f}"] = scores["prompts"]
        if text is not None:
            tables[f"{name}, by token"] = scores["tokens"] = ms.score_tokens(model, monitor, text)
        fields.append({"threshold": monitor.threshold, **scores})
    return Listing("scores", tables, monitors=fields)
