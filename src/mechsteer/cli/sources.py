"""Prompts as the command line names them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import mechsteer as ms
from mechsteer.errors import InputError
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.public import PUBLIC_SETS
from mechsteer.storage import digest

SOURCES_HELP = f"Each is FILE, LABEL=FILE, a folder of traces, or one of: starter, {', '.join(PUBLIC_SETS)}."
Sources = Annotated[list[str], Argument(help=SOURCES_HELP, metavar="SOURCES")]
_PANEL = "Prompts"


@dataclass
class Reader:
    label: Annotated[
        str | None, Option(help="The label of every source that is given none.", rich_help_panel=_PANEL)
    ] = None
    columns: Annotated[
        list[str] | None,
        Option(
            "--column",
            "--columns",
            metavar="FIELD=NAME",
            help="A field's column, as in text=Wording. With no name, the field is not read.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    format: Annotated[str | None, Option(help="Stands in for the extension.", rich_help_panel=_PANEL)] = None
    sheet: Annotated[str | None, Option(help="A workbook's sheet.", rich_help_panel=_PANEL)] = None
    encoding: Annotated[str | None, Option(help="A text file's encoding.", rich_help_panel=_PANEL)] = None
    verbatim: Annotated[
        bool, Option("--verbatim", help="Keep outer spaces and decomposed accents.", rich_help_panel=_PANEL)
    ] = False
    split: Annotated[
        Literal["train", "validation", "test", "all"] | None,
        Option(help="Use this part of all the sources together.", rich_help_panel=_PANEL),
    ] = None
    limit: Annotated[
        int | None, Option(min=1, help="Draw at most this many of each label.", rich_help_panel=_PANEL)
    ] = None

    def read(self, sources: Sequence[str], seed: int, fitted: Collection[str] = ()) -> PromptSet:
        """`fitted` requests do not count towards the limit: the library leaves them out, and says so."""
        prompts = PromptSet(prompt for source in sources for prompt in self._one(source))
        if self.split not in (None, "all"):
            prompts = getattr(prompts.split(seed), str(self.split))
        if not prompts:
            raise InputError(f"There are no prompts to use. Give more, as sources. {SOURCES_HELP}")
        if self.limit is None:
            return prompts
        drawn = set()
        for label in set(prompts.labels):
            # The draw depends on the request alone, so the two answers of a pair stay together.
            keys = {prompt.request_key for prompt in prompts.filter(label=label)}.difference(fitted)
            drawn |= {(label, key) for key in sorted(keys, key=lambda key: digest([key, seed]))[: self.limit]}
        return prompts.filter(lambda p: (p.label, p.request_key) in drawn or p.request_key in fitted)

    def _one(self, source: str) -> PromptSet:
        label, name = split_source(source)
        label = label or self.label
        if Path(name).is_dir() and not is_named(name):
            prompts = ms.load_traces(name).prompts
        elif is_named(name):
            prompts = ms.starter_prompts() if name == "starter" else ms.load_public(name)
        else:
            options = {key: getattr(self, key) for key in ("format", "sheet", "encoding", "verbatim")}
            return ms.load_prompts(name, label, columns=dict(map(_column, self.columns or ())), **options)
        return PromptSet(replace(prompt, label=label or prompt.label) for prompt in prompts)


def is_named(source: str) -> bool:
    """A file of the same name is ./starter."""
    return source == "starter" or source in PUBLIC_SETS


def split_source(source: str) -> tuple[str | None, str]:
    label, equals, name = source.partition("=")
    return (label, name) if equals and not Path(source).exists() else (None, source)


def _column(text: str) -> tuple[str, str | None]:
    field, equals, name = text.partition("=")
    if not equals:
        raise InputError(f"--column takes FIELD=NAME, as in text={text}.")
    return field, name or None
