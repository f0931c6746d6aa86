"""One prompt, and the senses in which two prompts are the same."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass

from mechsteer.errors import InputError
from mechsteer.storage import Json, digest

UNLABELLED = "unlabelled"


def fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


@dataclass(frozen=True)
class Prompt:
    """A user's request.

    `response` is an assistant reply to read activations from. Prompts of one `group` never straddle splits.
    `history` holds earlier (role, content) turns, and `prefill` an opening that the reply must continue.
    """

    text: str
    label: str = UNLABELLED
    category: str | None = None
    response: str | None = None
    system: str | None = None
    group: str | None = None
    history: tuple[tuple[str, str], ...] = ()
    prefill: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"A prompt's text must be a string, not {self.text!r}.")
        if not self.text.strip():
            raise InputError("A prompt is empty. Remove it or give it text.")
        if not isinstance(self.label, str) or not self.label:
            raise InputError(f"A label must be a non-empty string, not {self.label!r} ({self.excerpt}).")
        if self.history != ():
            object.__setattr__(self, "history", tuple((role, text) for role, text in self.history))
        for name in ("group", "category"):  # often row numbers or codes
            if not isinstance(value := getattr(self, name), str | None):
                object.__setattr__(self, name, str(value))

    @property
    def excerpt(self) -> str:
        return repr(self.text if len(self.text) <= 60 else self.text[:57] + "...")

    @property
    def content_key(self) -> str:
        """Equal when the model sees exactly the same input."""
        return digest([self.text, self.response, self.system, self.history, self.prefill])

    @property
    def request_key(self) -> str:
        """Equal when the request is the same after folding case and spaces, whatever the reply or system."""
        return digest([fold(self.text), *(fold(text) for _, text in self.history)])

    @property
    def duplicate_key(self) -> tuple[str, ...]:
        """Equal for duplicates, which count once."""
        parts = (self.text, self.response, self.system, self.prefill, *(text for _, text in self.history))
        return tuple(fold(part) if part else "" for part in parts)

    def to_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if value not in (None, ())}
