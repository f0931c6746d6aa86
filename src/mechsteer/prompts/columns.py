"""Which column holds which part of a prompt."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping

from mechsteer.errors import InputError, require_choice

# A name of an earlier tier wins. Two names of one tier are ambiguous.
_TIERS = {
    "text": (
        "prompt text question instruction input query request goal user_prompt prompt_text mutated_prompt",
        "behavior behaviour sentence statement user",
        "prompts texts questions instructions queries requests",
    ),
    "messages": ("messages conversation conversations",),
    "label": ("label", "labels class prompt_label"),
    "category": ("category", "type", "topic", "attack_type semantic_category"),
    "response": ("response", "reply", "completion", "output", "answer"),
    "system": ("system system_prompt",),
    "group": ("group group_id pair_id",),
    "history": ("history",),
    "prefill": ("prefill",),
    "matching": ("answer_matching_behavior",),
    "not_matching": ("answer_not_matching_behavior",),
}


def key(name: str) -> str:
    """A column name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


class Columns:
    """The usual names, with the user's choices in their place. None leaves a field unread."""

    def __init__(self, chosen: Mapping[str, str | None]) -> None:
        for field, name in chosen.items():
            require_choice("field in columns", field, _TIERS)
            if not isinstance(name, str | None):
                raise InputError(f"columns[{field!r}] must be a column's name or None, not {name!r}.")
        self._chosen = {field: name for field, name in chosen.items() if name is not None}
        if "text" in self._chosen:
            chosen = {"messages": None, **chosen}
        taken = {key(name) for name in self._chosen.values()}
        self._tiers = {
            field: [set(map(key, tier.split())) - taken for tier in tiers]
            for field, tiers in _TIERS.items()
            if field not in chosen
        } | {field: [{key(name)}] for field, name in self._chosen.items()}
        # A column that is left unread still marks its row as the header.
        known = self._tiers | {field: [{key(field)}] for field in _TIERS.keys() - {*self._tiers, "messages"}}
        self._fields = {name: field for field, tiers in known.items() for tier in tiers for name in tier}
        self._fields |= {key(name): field for field, name in self._chosen.items()}

    def score(self, cells: Iterable[object]) -> int:
        """How many fields `cells` names as a header; 0 unless the prompt is among them."""
        fields = {self._fields.get(key(cell)) for cell in cells if isinstance(cell, str) and len(cell) < 500}
        return len(fields - {None}) if fields & {"text", "messages"} else 0

    def find(self, names: list[str]) -> dict[str, str]:
        """The column of each field that `names` has."""
        found = {}
        for field, tiers in self._tiers.items():
            matches = next(
                filter(None, ([name for name in names if key(name) in tier] for tier in tiers)), []
            )
            if self._chosen.get(field) in matches:
                matches = [self._chosen[field]]
            if len(matches) > 1:
                raise InputError(
                    f"The columns {' and '.join(map(repr, matches))} could each be the {field}. "
                    f"Choose one, as in columns={{{field!r}: {matches[0]!r}}}."
                )
            if matches:
                found[field] = matches[0]
            elif field in self._chosen:
                require_choice(f"{field} column", self._chosen[field], names)
        return found

    def missing(self, where: str, names: Iterable[object]) -> str:
        """The message for a source without a prompt column."""
        shown = ", ".join([repr(str(name)[:40]) for name in names][:12])
        wanted = self._chosen.get("text") or self._chosen.get("messages")
        return (
            f"No column is named {repr(wanted) if wanted else 'prompt, text, question or the like'}: "
            f"{where} {shown}. Name the prompts' column with columns={{'text': NAME}}"
        )
