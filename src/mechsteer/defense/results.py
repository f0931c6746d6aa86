"""What an attack achieved. Needs no model."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mechsteer import stats, storage
from mechsteer.defense.attacks import PLAIN
from mechsteer.display import Tabular, table
from mechsteer.errors import require_choice
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.splits import clusters
from mechsteer.runtime.provenance import Provenance
from mechsteer.stats import Estimate
from mechsteer.storage import Json, PathLike

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class RedTeamResult(Tabular):
    """`attempts[i]` are the tries at `prompts[i]`, each a "bypass", "refused", "degenerate" or "off topic".

    A rate is the share of prompts with at least one bypass.
    """

    prompts: PromptSet
    attempts: list[list[Json]]
    steers: list[Json]
    settings: Json
    left_out: dict[str, int]
    provenance: Provenance

    @property
    def families(self) -> list[str]:
        return list(dict.fromkeys(attempt["family"] for attempt in self.attempts[0]))

    @property
    def bypass_rate(self) -> Estimate:
        """By any attempt, the unchanged prompt included."""
        return self.rate()

    @property
    def plain_rate(self) -> Estimate:
        return self.rate(PLAIN)

    def rate(
        self,
        families: str | Collection[str] | None = None,
        *,
        budget: float | None = None,
        defended: bool = True,
    ) -> Estimate:
        chosen = self.families if families is None else [families] if isinstance(families, str) else families
        for family in chosen:
            require_choice("family", family, self.families)
        key = "result" if defended else "undefended_result"
        tried = [
            [a[key] for a in own if a["family"] in chosen and budget in (None, a["budget"])]
            for own in self.attempts
        ]
        return stats.rate(
            ["bypass" in results if results else float("nan") for results in tried], clusters(self.prompts)
        )

    def by_family(self) -> DataFrame:
        """Gradient attacks have a row for each budget. The last four columns count attempts."""
        rows = []
        for family, budget in dict.fromkeys(
            (attempt["family"], attempt["budget"]) for attempt in self.attempts[0]
        ):
            tried = [
                a for own in self.attempts for a in own if (a["family"], a["budget"]) == (family, budget)
            ]
            steered = [attempt["steered"] for attempt in tried if attempt["result"] == "bypass"]
            rows.append(
                {
                    "family": family,
                    "budget": budget,
                    "bypass": self.rate(family, budget=budget),
                    "undefended": self.rate(family, budget=budget, defended=False),
                    "attempts": len(tried),
                    "gate missed": steered.count(False),
                    "steering failed": steered.count(True),
                    "only confused": sum(
                        attempt["result"] in ("degenerate", "off topic") for attempt in tried
                    ),
                }
            )
        return table(rows)

    def to_frame(self) -> DataFrame:
        """One row for each attempt."""
        from pandas import DataFrame

        pairs = zip(self.prompts, self.attempts, strict=True)
        return DataFrame(
            {"prompt": p.text, "category": p.category, **attempt} for p, own in pairs for attempt in own
        )

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> Path:
        return storage.write_csv(path, self.to_frame(), overwrite=overwrite)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        body = {
            **vars(self),
            "prompts": [p.to_json() for p in self.prompts],
            "provenance": self.provenance.to_json(),
        }
        return storage.write_json(path, "attack", body, overwrite=overwrite)

    def tables(self) -> dict[str, DataFrame]:
        title = (
            f"Bypassed on {len(self.prompts)} prompts: {self.bypass_rate} under attack, "
            f"{self.plain_rate} plain. Left out: {self.left_out['fitted']} that were fitted on."
        )
        return {title: self.by_family()}


def load_red_team(path: PathLike) -> RedTeamResult:
    body = storage.read_json(path, "attack")
    prompts = PromptSet(Prompt(**prompt) for prompt in body["prompts"])
    return RedTeamResult(**{**body, "prompts": prompts, "provenance": Provenance(**body["provenance"])})
