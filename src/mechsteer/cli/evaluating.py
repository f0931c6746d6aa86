"""Measuring what steering did: evaluate."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import mechsteer as ms
from mechsteer.cli.models import Judging, Loader
from mechsteer.cli.options import (
    KeepFitted,
    MaxNewTokens,
    Seed,
    Temperature,
    given,
    parse_numbers,
    require_unused,
)
from mechsteer.cli.output import Exports, discard_pieces, pieces_of
from mechsteer.cli.results import with_attribution
from mechsteer.cli.sources import SOURCES_HELP, Reader
from mechsteer.cli.stored import SteerFiles, Steering, combined, only, split_spec
from mechsteer.errors import InputError
from mechsteer.prompts.records import PAIR_LABELS

_BOTH_SIGNS = "-1,-0.5,0.5,1"
_SEARCH_PROMPTS = 32
_PANEL = "Search"


def _option(meaning: str, default: str | bool = False) -> Any:
    return Option(help=meaning, show_default=default, rich_help_panel=_PANEL)


@dataclass
class Searching:
    search: Annotated[
        bool,
        Option(
            "--search",
            help=f"Choose a vector, sign and strength on {_SEARCH_PROMPTS} validation prompts of each label. "
            "Exits 1 if nothing fits the budget.",
            rich_help_panel=_PANEL,
        ),
    ] = False
    target: Annotated[str | None, _option("The label to act on.", "attack")] = None
    outcome: Annotated[Literal["refused", "answered"] | None, _option("What to bring about.", "refused")] = (
        None
    )
    max_over_refusal: Annotated[float | None, _option("Rise in other labels' refusals.", "0.1")] = None
    max_degenerate: Annotated[float | None, _option("Rise in degenerate replies.", "0.02")] = None
    max_surprisal: Annotated[float | None, _option("Rise in nats a token.", "1.5")] = None
    best: Annotated[Path | None, _option("Save the chosen steer, as a defense.")] = None


def evaluate(
    steering: Steering,
    searching: Searching,
    reader: Reader,
    loader: Loader,
    judging: Judging,
    output: Exports,
    sources: Annotated[list[str] | None, Argument(help=SOURCES_HELP, metavar="SOURCES")] = None,
    files: SteerFiles = None,
    systems: Annotated[list[str] | None, Option("--system", help="A system prompt, as a condition.")] = None,
    together: Annotated[bool, Option("--together", help="Apply all the files at once.")] = False,
    attribute: Annotated[
        bool, Option("--attribute", help="Measure each file alone, each left out, and all together.")
    ] = False,
    rejudge: Annotated[Path | None, Option(help="Judge this saved evaluation again, with no model.")] = None,
    controls: Annotated[bool, Option(help="Add random directions of the same norm.")] = True,
    benign: Annotated[
        list[str] | None, Option(help="A label to measure KL on.", show_default="benign, safe, harmless")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    keep_fitted: KeepFitted = False,
    out: Annotated[
        Path | None, Option("--out", "-o", help="Every reply and measure.", show_default="evaluation.json")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Measure refusal against coherence, or answer probability for an A/B file.

    Each file at each strength is a condition, by default at -1, -0.5, 0.5 and 1. A run that was
    interrupted resumes.
    """
    modes = {"system": systems, "together": together, "attribute": attribute}
    decoding = given(max_new_tokens=max_new_tokens, temperature=temperature, benign=benign)
    path = out or Path("evaluation.json")
    if not searching.search:
        require_unused("without --search", **vars(searching))
    if rejudge:
        if sources:
            raise InputError("--rejudge reads its prompts from the saved evaluation. Leave out the sources.")
        unused = vars(steering) | vars(reader) | vars(loader) | modes | decoding
        require_unused("with --rejudge", steer=files, search=searching.search, **unused)
        output.claim(path)
        return _finish(ms.load_evaluation(rejudge).rejudge(judging.load()), path, output)
    options = {"controls": controls, "seed": seed, "chat": loader.chat}
    if searching.search:
        require_unused(
            "with --search", temperature=temperature, benign=benign, keep_fitted=keep_fitted, **modes
        )
        output.claim(path, searching.best)
        vectors, prompts, settings = _search_inputs(
            files or [], sources or [], steering, searching, reader, seed
        )
        judge = judging.load()
        search = ms.search_steering(
            loader.load(vectors), vectors, prompts, judge=judge, **settings, **options, **decoding
        )
        return _finish_search(search, path, searching.best, output)

    conditions = _conditions(
        steering.read(files or [], "1" if together or attribute else _BOTH_SIGNS), **modes
    )
    steers = [steer for parts in conditions.values() if not isinstance(parts, str) for steer in parts]
    from mechsteer.steering.policy import fitted_on

    prompts = reader.read(sources or [], seed, () if keep_fitted else fitted_on(steers))
    options["keep_fitted"] = keep_fitted
    vectors = [steer.vector for steer in steers]
    if set(prompts.labels) == set(PAIR_LABELS):
        unused = {"out": out, "plot": output.plot, "attribute": attribute, "judge": judging != Judging()}
        require_unused("to A/B pairs, which --csv and --report keep", **unused, **decoding)
        output.claim()
        pairs = ms.evaluate_pairs(loader.load(vectors), prompts, conditions, **options)
        output.export(pairs, pairs.to_frame)
        return output.show(pairs, summary=pairs.to_frame())
    output.claim(path)
    run, judge = ms.attribute if attribute else ms.evaluate, judging.load()
    result = run(
        loader.load(vectors), prompts, conditions, judge=judge, to=pieces_of(path), **options, **decoding
    )
    _finish(result, path, output)
    discard_pieces(path)


def _conditions(
    files: list[dict[str, list[Any]]], system: Any, together: Any, attribute: Any
) -> dict[str, Any]:
    if attribute:
        require_unused("with --attribute", system=system, together=together)
        conditions = {next(iter(file)): only(file) for file in files}
        if len(conditions) < 2:
            raise InputError("--attribute compares two or more different steers. Give each with --steer.")
        return conditions
    steered = combined(files) if together else {name: file[name] for file in files for name in file}
    return steered | {f"system prompt {number}": text for number, text in enumerate(system or (), start=1)}


def _finish(result: Any, path: Path, output: Exports) -> None:
    output.save(path, result.save)
    output.export(result, result.to_frame, "plot_tradeoff")
    output.show(with_attribution(result))


def _search_inputs(
    files: list[str], sources: list[str], steering: Steering, searching: Searching, reader: Reader, seed: int
) -> tuple[list[Any], Any, dict[str, Any]]:
    require_unused("with --search", op=steering.op, transfer=steering.transfer)
    if not files or any(split_spec(file)[1] for file in files):
        raise InputError(
            "--search takes vectors without strengths: --steer FILE, and --strength for a ladder."
        )
    vectors = [vector for file in files for vector in ms.import_vectors(file)]
    reader = replace(reader, split=reader.split or "validation", limit=reader.limit or _SEARCH_PROMPTS)
    prompts = reader.read(sources, seed, frozenset().union(*(vector.fitted_on for vector in vectors)))
    label = searching.target or "attack"
    prompts.require_label(label)
    costs = {name: getattr(searching, f"max_{name}") for name in ("over_refusal", "degenerate", "surprisal")}
    settings = given(
        label=label,
        outcome=searching.outcome,
        strengths=steering.strength and parse_numbers(steering.strength),
        budget=ms.Budget(**given(**costs)),
        positions=steering.positions,
        unit=steering.unit,
        when=steering.gate(),
    )
    return vectors, prompts, settings


def _finish_search(search: Any, path: Path, best: Path | None, output: Exports) -> None:
    output.save(path, search.evaluation.save)
    if search.best:
        output.save(best, ms.Defense(search.best, search.verdict).save)
    output.export(search, search.evaluation.to_frame, "plot_tradeoff")
    output.show(search)
    if not search.best:
        raise Exit(1)
