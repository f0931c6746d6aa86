"""The entry point. The library loads inside each verb, so that `--help` starts without torch."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from mechsteer.cli import defending, evaluating, files, finding, starting, steering
from mechsteer.cli.options import with_groups
from mechsteer.cli.output import say
from mechsteer.errors import MechsteerError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for verb in (
    *(starting.demo, starting.check, starting.fetch),
    *(finding.record, finding.sweep, finding.build),
    *(steering.steer, evaluating.evaluate, defending.defend, defending.attack),
    *(files.report, files.show, files.export),
):
    app.command()(with_groups(verb))


def _version(asked: bool) -> None:
    if asked:
        print(f"mechsteer {version('mechsteer')}")
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Record activations, find a direction, steer with it and measure what that did. Start with `demo`."""


def main(arguments: Sequence[str] | None = None) -> int:
    """0 on success, 1 for a negative verdict, 2 for an error that the user can mend, 130 after Ctrl-C."""
    try:
        with _quiet():
            app(arguments, prog_name="mechsteer")
    except MechsteerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except SystemExit as stop:
        if stop.code == 130:
            say("Interrupted. What was stored is intact.")
        return int(stop.code or 0)
    return 0


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A warning is one line, and what the model libraries tell their developers is left out."""
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", module="torch|transformer|huggingface_hub|accelerate")
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {' '.join(str(message).split())}")
        yield
