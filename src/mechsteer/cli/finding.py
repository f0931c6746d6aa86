"""From prompts to a direction: record, sweep and build."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import mechsteer as ms
from mechsteer.cli.models import DEFAULT_MODEL, Loader
from mechsteer.cli.options import (
    FalsePositiveRate,
    Method,
    Negative,
    Positive,
    Seed,
    given,
    parse_layers,
    require_unused,
)
from mechsteer.cli.output import Exports, Output, Printer, require_writable
from mechsteer.cli.results import Listing
from mechsteer.cli.sources import Reader, Sources, split_source
from mechsteer.errors import InputError, require_choice

Traces = Annotated[Path, Argument(help="A folder that `record` wrote.")]
Fitting = Annotated[Method | None, Option(help="By default mean_diff; a monitor chooses its own.")]
_CONTRAST_PROMPTS, _SEARCH_PROMPTS = 64, 32


def record(
    sources: Sources,
    reader: Reader,
    loader: Loader,
    printer: Printer,
    out: Annotated[
        Path | None, Option("--out", "-o", help="A folder.", show_default="traces/SOURCES-MODEL")
    ] = None,
    layers: Annotated[str | None, Option(help="As in 8-22 or 4,8,12.", show_default="all")] = None,
    hooks: Annotated[list[str] | None, Option("--hook", help="Any other hook point, by name.")] = None,
    pooling: Annotated[str, Option(help="Any of mean, last, response and tokens.")] = "mean,last",
    seed: Seed = 0,
) -> None:
    """Record activations. Recording into the same folder again resumes and appends."""
    prompts, chosen = reader.read(sources, seed), parse_layers(layers)
    prompts.require_one_label_each()
    names = [Path(split_source(source)[1]).stem for source in sources[:3]]
    names += [Path(loader.model or DEFAULT_MODEL).name, *["raw"] * (loader.chat is False)]
    out = out or Path("traces", _file_name("-".join(names)))
    require_writable(out)
    from mechsteer.runtime.pooling import POOLINGS

    poolings = [name.strip() for name in pooling.split(",")]
    for name in poolings:
        require_choice("pooling", name, POOLINGS)
    logger = ms.ActivationLogger(
        loader.load(), layers=chosen, hooks=hooks, pooling=poolings, chat=loader.chat
    )
    traces = logger.record(prompts, to=out)
    printer.saved.append(out)
    printer.show(traces, n=len(traces))


def sweep(
    traces: Traces,
    output: Exports,
    positive: Positive = "attack",
    negative: Negative = "benign",
    method: Fitting = None,
    out: Annotated[Path | None, Option("--out", "-o", help="Save the sweep, with every vector.")] = None,
    seed: Seed = 0,
) -> None:
    """Find the layer that best separates two labels, and test it on held-out prompts."""
    output.claim(out)
    options = given(positive=positive, negative=negative, method=method, seed=seed)
    result = ms.sweep_layers(ms.load_traces(traces), **options)
    output.save(out, result.save)
    output.export(result, lambda: result.by_layer, "plot_layers")
    output.show(result)


def build(
    sources: Annotated[list[str], Argument(help="Folders of traces; for refusal, any prompt sources.")],
    reader: Reader,
    loader: Loader,
    output: Output,
    kind: Annotated[
        Literal["vector", "categories", "monitor", "refusal"],
        Option(help="categories: a vector for each. refusal: from the model's replies, by a search."),
    ] = "vector",
    positive: Positive = "attack",
    negative: Negative = "benign",
    layer: Annotated[int | None, Option(min=0, help="By default the best on validation prompts.")] = None,
    pooling: Annotated[str | None, Option(help="By default the best; with --layer, last.")] = None,
    method: Fitting = None,
    false_positive_rate: FalsePositiveRate = None,
    out: Annotated[
        Path | None,
        Option("--out", "-o", help="For categories, a folder.", show_default="KIND.safetensors"),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Fit a steering vector or a monitor on the training split."""
    if kind != "monitor":
        require_unused(f"to --kind {kind}", false_positive_rate=false_positive_rate)
    out = out or Path(kind if kind == "categories" else f"{kind}.safetensors")
    output.claim(None if kind == "categories" else out)
    if kind == "refusal":
        require_unused("to --kind refusal", pooling=pooling, method=method)
        return _refusal(sources, reader, loader, output, positive, layer, out, seed)
    require_unused("to stored traces", **vars(reader), **vars(loader))
    first, *others = map(ms.load_traces, sources)
    traces, fit = sum(others, first), given(positive=positive, negative=negative, method=method)
    if kind == "monitor":
        place = given(layer=layer, pooling=pooling, false_positive_rate=false_positive_rate)
        result = ms.fit_monitor(traces, **fit, **place, seed=seed)
    else:
        fit |= _place(traces, layer, pooling, fit, seed)
        if kind == "categories":
            return _save_each(ms.build_category_vectors(traces.split(seed).train, **fit), out, output)
        result = ms.build_steering_vector(traces.split(seed).train, **fit)
    output.save(out, result.save)
    output.show(result)


def _place(
    traces: Any, layer: int | None, pooling: str | None, fit: dict[str, Any], seed: int
) -> dict[str, Any]:
    if layer is not None:
        return {
            "layer": layer,
            "pooling": pooling or ("last" if "last" in traces.poolings else traces.poolings[0]),
        }
    found = ms.sweep_layers(traces, **fit, seed=seed)
    if pooling is None:
        return {"layer": found.best_layer, "pooling": found.best_pooling}
    require_choice("swept pooling", pooling, sorted({row["pooling"] for row in found.layer_rows}))
    rows = [row for row in found.layer_rows if row["pooling"] == pooling]
    return {"layer": max(rows, key=lambda row: (row["auc"], row["effect_size"]))["layer"], "pooling": pooling}


def _save_each(vectors: dict[str, Any], folder: Path, output: Output) -> None:
    paths = [folder / f"{_file_name(category)}.safetensors" for category in vectors]
    if len(set(paths)) < len(paths):
        raise InputError(f"Two of the categories {', '.join(vectors)} would share a file name. Rename one.")
    output.claim(*paths)
    for path, vector in zip(paths, vectors.values(), strict=True):
        output.save(path, vector.save)
    numbered = {str(number): vector for number, vector in enumerate(vectors.values(), start=1)}
    cosines = ms.cosines(numbered)
    rows = [
        {"": n, "category": v.name, "layer": v.layer, "norm": v.norm, **cosines[n]}
        for n, v in numbered.items()
    ]
    fields = {"vectors": list(vectors.values()), "cosines": cosines.to_numpy()}
    output.show(Listing("vectors", {"A vector for each category, and their cosines": rows}, **fields))


def _refusal(
    sources: list[str],
    reader: Reader,
    loader: Loader,
    output: Output,
    label: str,
    layer: int | None,
    out: Path,
    seed: int,
) -> None:
    train, validation, _ = reader.read(sources, seed).split(seed)
    # Ungated, any refusal vector refuses benign prompts too, so it is chosen on the targets alone.
    targets = validation.take(validation.require_label(label)).sample(_SEARCH_PROMPTS, seed=seed)
    model = loader.load(ms.load_traces(source) for source in sources if Path(source).is_dir())
    vectors = ms.build_refusal_vectors(
        model,
        train.sample(_CONTRAST_PROMPTS, seed=seed),
        layers=None if layer is None else [layer],
        chat=loader.chat,
    )
    search = ms.search_steering(model, vectors, targets, label=label, chat=loader.chat, seed=seed)
    if search.best:
        vector = search.best.vector
        output.save(
            out, replace(vector, details=vector.details | {"best_strength": search.best.strength}).save
        )
    output.show(search)
    if not search.best:
        raise Exit(1)


def _file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text.lower()).strip("-")[:120] or "unnamed"
