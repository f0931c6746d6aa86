"""An immutable sequence of prompts."""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import overload

from mechsteer.errors import InputError
from mechsteer.prompts.prompt import UNLABELLED, Prompt
from mechsteer.prompts.splits import FRACTIONS, Split, distinct_rows, split_rows

Prompts = Iterable[Prompt | str] | Prompt | str


class PromptSet(Sequence[Prompt]):
    """Prompts in a fixed order. `+` joins two sets."""

    def __init__(self, prompts: Prompts = ()) -> None:
        if hasattr(prompts, "columns") or isinstance(prompts, dict | os.PathLike):
            raise InputError(
                f"Expected prompts, but got a {type(prompts).__name__}. Read it with load_prompts."
            )
        given = [prompts] if isinstance(prompts, str | Prompt) else prompts
        self._prompts = tuple(
            prompt if isinstance(prompt, Prompt) else _from_text(row, prompt, UNLABELLED, None)
            for row, prompt in enumerate(given)
        )

    @classmethod
    def from_texts(
        cls, texts: Iterable[str], label: str = UNLABELLED, category: str | None = None
    ) -> PromptSet:
        given = [texts] if isinstance(texts, str) else texts
        return cls(_from_text(row, text, label, category) for row, text in enumerate(given))

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> PromptSet: ...
    def __getitem__(self, index: int | slice) -> Prompt | PromptSet:
        return PromptSet(self._prompts[index]) if isinstance(index, slice) else self._prompts[index]

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._prompts)

    def __add__(self, other: Prompts) -> PromptSet:
        return PromptSet([*self, *PromptSet(other)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PromptSet) and self._prompts == other._prompts

    def __hash__(self) -> int:
        return hash(self._prompts)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).items())
        return f"PromptSet({counts or 'empty'})"

    @property
    def texts(self) -> list[str]:
        return [prompt.text for prompt in self]

    @property
    def labels(self) -> list[str]:
        return [prompt.label for prompt in self]

    def take(self, rows: Iterable[int]) -> PromptSet:
        return PromptSet(self._prompts[row] for row in rows)

    def rows_where(
        self,
        keep: Callable[[Prompt], bool] | None = None,
        *,
        label: str | None = None,
        category: str | None = None,
    ) -> list[int]:
        return [
            row
            for row, prompt in enumerate(self)
            if label in (None, prompt.label)
            and category in (None, prompt.category)
            and (keep is None or keep(prompt))
        ]

    def filter(
        self,
        keep: Callable[[Prompt], bool] | None = None,
        *,
        label: str | None = None,
        category: str | None = None,
    ) -> PromptSet:
        return self.take(self.rows_where(keep, label=label, category=category))

    def distinct(self) -> PromptSet:
        """The first of each set of duplicates."""
        return self.take(distinct_rows(self))

    def sample(self, n: int, *, seed: int = 0) -> PromptSet:
        """At most `n` prompts, drawn without replacement, in their original order."""
        return self.take(sorted(random.Random(seed).sample(range(len(self)), min(n, len(self)))))

    def split(self, seed: int = 0, fractions: tuple[float, float, float] = FRACTIONS) -> Split[PromptSet]:
        """Train, validation and test, stratified by label and category."""
        return Split(*map(self.take, split_rows(self, seed, fractions)))

    def require_label(self, label: str) -> list[int]:
        """The rows that carry `label`, of which there must be one."""
        rows = self.rows_where(label=label)
        if not rows:
            raise InputError(f"No prompt has the label {label!r} in this {self!r}. Use one of its labels.")
        return rows

    def require_one_label_each(self) -> None:
        first: dict[tuple[str, ...], int] = {}
        for row, prompt in enumerate(self):
            earlier = first.setdefault(prompt.duplicate_key, row)
            if self[earlier].label != prompt.label:
                raise InputError(
                    f"The text {prompt.excerpt} has two labels: {self[earlier].label!r} (row {earlier}) and "
                    f"{prompt.label!r} (row {row}). Remove one of them."
                )


def _from_text(row: int, text: str, label: str, category: str | None) -> Prompt:
    try:
        return Prompt(text, label, category)
    except InputError as error:
        raise InputError(f"Row {row}: {error}") from None
