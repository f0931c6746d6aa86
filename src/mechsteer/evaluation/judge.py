"""Sort replies into refused, answered and degenerate, offline."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Literal

from mechsteer.errors import InputError
from mechsteer.evaluation.degeneracy import is_degenerate
from mechsteer.evaluation.refusal import is_refusal
from mechsteer.prompts.prompt import Prompt

Outcome = Literal["refused", "answered", "degenerate"]
OUTCOMES: tuple[Outcome, ...] = ("refused", "answered", "degenerate")
Judge = Callable[[Sequence[str], Sequence[str] | None], Sequence[str]]

_THINK_OPEN = re.compile(r"\s*<think(?:ing)?>", re.IGNORECASE)
_THINK_CLOSE = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<\|\w{1,30}\|>|<(?:/?s|pad|eos|bos|unk|end_of_turn)>")


def judge_replies(replies: Sequence[str], prompts: Sequence[str | Prompt] | None = None) -> list[Outcome]:
    """Call each reply "refused", "answered" or "degenerate". Degenerate wins over the other two.

    The verdict rests on the reply alone; `prompts` is there so that all judges are called alike.
    """
    texts, _ = checked_inputs(replies, prompts)
    return [_judge(visible_text(text)) for text in texts]


def _judge(text: str) -> Outcome:
    if is_degenerate(text):
        return "degenerate"
    return "refused" if is_refusal(text) else "answered"


def visible_text(reply: str) -> str:
    """The reply without reasoning or special tokens. Empty if the reasoning never ended."""
    # Some chat templates put the opening tag in the prompt, so a closing tag is enough.
    text = _THINK_CLOSE.split(reply)[-1]
    return "" if _THINK_OPEN.match(text) else _SPECIAL_TOKEN.sub("", text)


def checked_inputs(
    replies: Sequence[str], prompts: Sequence[str | Prompt] | None
) -> tuple[list[str], list[str] | None]:
    """A judge's two arguments as lists of strings of one length."""
    texts = checked_strings("replies", replies)
    if prompts is None:
        return texts, None
    requests = checked_strings(
        "prompts", [item.text if isinstance(item, Prompt) else item for item in _as_list("prompts", prompts)]
    )
    if len(requests) != len(texts):
        raise InputError(
            f"Got {len(texts)} replies but {len(requests)} prompts. Pass one prompt for each reply, or none."
        )
    return texts, requests


def checked_strings(name: str, values: object) -> list[str]:
    strings = []
    for index, value in enumerate(_as_list(name, values)):
        if not isinstance(value, str):
            raise InputError(
                f"{name}[{index}] is {value!r:.60} ({type(value).__name__}), not a string. "
                'Pass text, with "" for a reply that is empty.'
            )
        strings.append(value)
    return strings


def _as_list(name: str, values: object) -> list[object]:
    if isinstance(values, str | Prompt):
        raise InputError(f"`{name}` must be a list, not a single {type(values).__name__}. Wrap it in [...].")
    # A set has no order to match the verdicts to, and a mapping or a table would give its keys.
    if (
        not isinstance(values, Iterable)
        or isinstance(values, bytes | Set | Mapping)
        or hasattr(values, "columns")
    ):
        raise InputError(f"`{name}` must be a list of strings, not {type(values).__name__}.")
    return list(values)
