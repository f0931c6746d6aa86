"""Splits that keep duplicates and groups together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from mechsteer.errors import InputError
from mechsteer.prompts.prompt import Prompt
from mechsteer.storage import digest

FRACTIONS = (0.6, 0.2, 0.2)
Part = TypeVar("Part")


class Split(NamedTuple, Generic[Part]):
    """Fit on `train`, choose on `validation`, report on `test`."""

    train: Part
    validation: Part
    test: Part


def distinct_rows(prompts: Sequence[Prompt]) -> list[int]:
    first: dict[tuple[str, ...], int] = {}
    for row, prompt in enumerate(prompts):
        first.setdefault(prompt.duplicate_key, row)
    return list(first.values())


def clusters(prompts: Sequence[Prompt]) -> list[int]:
    """A number for each prompt, shared by those that a request or a group links: the independent units."""
    parent = list(range(len(prompts)))

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    first: dict[object, int] = {}
    for row, prompt in enumerate(prompts):
        parent[root(row)] = root(first.setdefault(prompt.request_key, row))
        if prompt.group is not None:
            parent[root(row)] = root(first.setdefault(("group", prompt.group), row))
    return [root(row) for row in range(len(prompts))]


def split_rows(
    prompts: Sequence[Prompt], seed: int, fractions: tuple[float, float, float] = FRACTIONS
) -> Split[list[int]]:
    """Row numbers of each part. The result depends on the prompts and the seed, not on their order."""
    if len(fractions) != 3 or min(fractions) < 0 or not math.isclose(sum(fractions), 1):
        raise InputError(f"Split fractions must be three shares that add up to 1, not {fractions}.")
    members = defaultdict(list)
    for row, cluster in enumerate(clusters(prompts)):
        members[cluster].append(row)
    strata = defaultdict(list)
    for rows in members.values():
        category, key = min((prompts[row].category or "", prompts[row].request_key) for row in rows)
        place = digest([seed, category]), digest([seed, key])
        strata[frozenset(prompts[row].label for row in rows)].append((place, rows))

    parts: Split[list[int]] = Split([], [], [])
    for stratum in strata.values():
        dealt = [0, 0, 0]
        for count, (_, rows) in enumerate(sorted(stratum), start=1):
            # Dealing to the part furthest behind its share spreads every category in proportion.
            behind = [count * share - had for share, had in zip(fractions, dealt, strict=True)]
            part = behind.index(max(behind))
            dealt[part] += 1
            parts[part].extend(rows)
    return Split(*map(sorted, parts))
