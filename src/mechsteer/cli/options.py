"""Options that verbs share. A dataclass of options stands in a verb's signature for all of its fields."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, Literal

from typer import Option

from mechsteer.errors import InputError

Seed = Annotated[int, Option(help="Sets the split, and every other random choice.")]
Positive = Annotated[str, Option(help="The label that the direction points to.")]
Negative = Annotated[str, Option(help="The label that it points away from.")]
Method = Literal["mean_diff", "pca", "logistic", "lda"]
FalsePositiveRate = Annotated[
    float | None,
    Option(
        min=0, max=1, help="What the monitor's threshold allows.", show_default="0.05, or 0.10 for a defense"
    ),
]
MaxNewTokens = Annotated[int | None, Option(min=1, help="The length of a reply.")]
Temperature = Annotated[float | None, Option(min=0, help="Above 0, replies are sampled.", show_default="0")]
KeepFitted = Annotated[
    bool, Option("--keep-fitted", help="Also use prompts that a vector or monitor was fitted on.")
]
_RANGE = re.compile(r"(\d{1,4})(?:-(\d{1,4}))?")


def with_groups(verb: Callable[..., None]) -> Callable[..., None]:
    """`verb` as typer needs it, with one parameter for each option."""
    own = inspect.signature(verb).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(verb, assigned=("__name__", "__doc__"))
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{member: values.pop(member) for member in members[name]})
        with contextlib.redirect_stdout(sys.stderr):  # a library's stray print would spoil the JSON
            verb(**values)

    flat = [
        p.replace(kind=p.KEYWORD_ONLY) for name in own for p in members.get(name, {name: own[name]}).values()
    ]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    vars(run)["__signature__"] = inspect.Signature(flat)
    return run


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set. The library's own defaults stand for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def require_unused(context: str, **options: Any) -> None:
    """An option that would be ignored is a mistake to tell the user of."""
    for name, value in given(**options).items():
        flag = "raw" if (name, value) == ("chat", False) else value is not False and name.replace("_", "-")
        if flag:
            raise InputError(f"--{flag} does not apply {context}. Leave it out.")


def parse_layers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: list[int] = []
    for part in text.split(","):
        found = _RANGE.fullmatch(part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not span:
            raise InputError(f"Cannot read the layers {text!r}. Write them as 12, 8-22 or 4,8,12-14.")
        layers += span
    return list(dict.fromkeys(layers))


def parse_numbers(text: str) -> list[float]:
    try:
        return list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise InputError(f"Cannot read the strengths {text!r}. Write them as 0.5 or -1,0.5,1.") from None
