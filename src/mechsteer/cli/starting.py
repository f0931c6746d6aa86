"""First steps: demo, check and fetch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import mechsteer as ms
from mechsteer.cli.models import DEFAULT_MODEL, Chat, Device, Dtype, Loader, hide_loading_bars
from mechsteer.cli.options import require_unused
from mechsteer.cli.output import Output, Printer, require_writable
from mechsteer.cli.results import Listing
from mechsteer.display import Tabular
from mechsteer.errors import require_choice
from mechsteer.prompts.public import PUBLIC_SETS


def demo(
    output: Output,
    model: Annotated[str, Option("--model", "-m", help="A hub name or folder.")] = DEFAULT_MODEL,
    out: Annotated[Path, Option("--out", "-o", help="The folder for results.")] = Path("mechsteer-demo"),
) -> None:
    """Run the whole job on the starter prompts and a small model."""
    require_writable(out)
    from mechsteer.cli.demo import run_demo

    hide_loading_bars()
    results: list[Tabular] = []
    run_demo(model, out, output.overwrite, results.append if output.json else output.show)
    if output.json:
        output.show(Listing("demo", {}, results=results, out=out))


def check(
    printer: Printer,
    model: Annotated[str, Argument(help="A hub name or folder.")] = DEFAULT_MODEL,
    dtype: Dtype = None,
    device: Device = None,
    tokens: Annotated[
        str | None, Option(metavar="TEXT", help="Also show which tokens of this prompt are read and steered.")
    ] = None,
    chat: Chat = None,
) -> None:
    """Check that recording and steering are right on a model. Exits 1 if not."""
    if tokens is None:
        require_unused("without --tokens", chat=chat)
    prompt = None if tokens is None else ms.Prompt(tokens)
    from mechsteer.steering.check import check_model, show_tokens

    loaded = Loader(model, dtype, device).load()
    result, shown = check_model(loaded, prompt), prompt and show_tokens(loaded, prompt, chat)
    tables = result.tables() | ({"Tokens": shown} if prompt else {})
    facts = {"model": result.model, "checks": result.rows, "tokens": shown}
    printer.show(Listing("check", tables, passed=result.passed, **facts))
    if not result.passed:
        raise Exit(1)


def fetch(
    printer: Printer,
    names: Annotated[list[str] | None, Argument(help="With none, list the sets.", metavar="NAMES")] = None,
    cache: Annotated[Path | None, Option(help="By default $MECHSTEER_CACHE, else your cache folder.")] = None,
) -> None:
    """Download public prompt sets, and print their licences and citations."""
    for name in names or ():
        require_choice("public set", name, PUBLIC_SETS)
    sets = [
        {"name": name}
        | {fact: getattr(PUBLIC_SETS[name], fact) for fact in ("description", "licence", "citation")}
        | ({"path": ms.fetch(name, cache=cache)} if names else {})
        for name in names or PUBLIC_SETS
    ]
    printer.show(Listing("public sets", {"Public prompt sets": sets}, sets=sets))
