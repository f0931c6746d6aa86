"""An evaluation's replies, and every summary derived from them. Needs no model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mechsteer import stats, storage
from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, require_choice
from mechsteer.evaluation.coherence import coherence
from mechsteer.evaluation.conditions import BASELINE
from mechsteer.evaluation.degeneracy import repetition
from mechsteer.evaluation.judge import OUTCOMES, Judge, judge_replies
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.splits import clusters
from mechsteer.runtime.provenance import Provenance
from mechsteer.stats import Estimate
from mechsteer.storage import Json, PathLike

if TYPE_CHECKING:
    from pandas import DataFrame

MEASURES = ("coherence", "surprisal", "repetition", "relevance", "kl", "n_tokens", "steered")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Tabular):
    """`replies[condition][i]` holds the reply to `prompts[i]`, its outcome, and each of `MEASURES`.

    `left_out` counts the prompts that were fitted on and the duplicates.
    """

    prompts: PromptSet
    conditions: dict[str, Json]
    replies: dict[str, list[Json]]
    settings: Json
    left_out: dict[str, int]
    provenance: Provenance

    @property
    def labels(self) -> list[str]:
        return sorted(set(self.prompts.labels))

    def rate(
        self, condition: str, label: str | None = None, outcome: str = "refused", category: str | None = None
    ) -> Estimate:
        """The share of replies with this outcome. A refusal that is degenerate counts as degenerate."""
        rows = self._rows(label, category)
        return stats.rate(self._hits(condition, outcome)[rows], self._groups[rows])

    def difference(
        self,
        condition: str,
        label: str | None = None,
        outcome: str = "refused",
        category: str | None = None,
        against: str = BASELINE,
    ) -> Estimate:
        """The change in a rate on the same prompts, with its interval and `.p_value`."""
        rows = self._rows(label, category)
        hits, reference = (self._hits(name, outcome)[rows] for name in (condition, against))
        return stats.paired_difference(hits, reference, self._groups[rows])

    def mean(
        self, condition: str, measure: str, label: str | None = None, category: str | None = None
    ) -> Estimate:
        require_choice("condition", condition, self.conditions)
        require_choice("measure", measure, MEASURES)
        rows = self._rows(label, category)
        return stats.mean([self.replies[condition][row][measure] for row in rows], self._groups[rows])

    def summary(self) -> DataFrame:
        """One row for each condition and label."""
        rows = []
        for name in self.conditions:
            for label in self.labels:
                change = self.difference(name, label) if name != BASELINE else Estimate()
                rates: Json = {outcome: self.rate(name, label, outcome) for outcome in OUTCOMES}
                means = {
                    measure: self.mean(name, measure, label) for measure in ("coherence", "relevance", "kl")
                }
                tested = {"refused vs baseline": change, "p": change.p_value}
                rows.append(
                    {"condition": name, "label": label, "n": rates["refused"].n, **rates, **tested, **means}
                )
        return table(rows)

    def by_category(self) -> DataFrame:
        parts = sorted({(prompt.label, prompt.category) for prompt in self.prompts if prompt.category})
        return table(
            {"condition": name, "label": label, "category": category, "n": len(self._rows(label, category))}
            | {outcome: self.rate(name, label, outcome, category) for outcome in OUTCOMES}
            for name in self.conditions
            for label, category in parts
        )

    def to_frame(self) -> DataFrame:
        """One row for each reply."""
        from pandas import DataFrame

        return DataFrame(
            {
                "condition": name,
                "prompt": prompt.text,
                "label": prompt.label,
                "category": prompt.category,
                **reply,
            }
            for name, replies in self.replies.items()
            for prompt, reply in zip(self.prompts, replies, strict=True)
        ).astype({"surprisal": float, "relevance": float, "kl": float})

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> Path:
        return storage.write_csv(path, self.to_frame(), overwrite=overwrite)

    def rejudge(self, judge: Judge = judge_replies) -> Evaluation:
        return judged(self, judge)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        return storage.write_json(path, "evaluation", self.to_json(), overwrite=overwrite)

    def to_json(self) -> Json:
        fields = {name: getattr(self, name) for name in ("conditions", "replies", "settings", "left_out")}
        return {
            "prompts": [prompt.to_json() for prompt in self.prompts],
            **fields,
            "provenance": self.provenance.to_json(),
        }

    @classmethod
    def from_json(cls, body: Json) -> Evaluation:
        prompts = PromptSet(Prompt(**prompt) for prompt in body["prompts"])
        return cls(**{**body, "prompts": prompts, "provenance": Provenance(**body["provenance"])})

    def tables(self) -> dict[str, DataFrame]:
        title = (
            f"{self.provenance.model}, {len(self.prompts)} prompts, with 95% intervals. Left out: "
            f"{self.left_out['fitted']} that were fitted on, {self.left_out['duplicates']} duplicates."
        )
        shown = self.summary().drop(columns=["answered", "refused vs baseline"])
        for measure in ("coherence", "relevance", "kl"):
            shown[measure] = shown[measure].astype(float)
        return {title: shown}

    @cached_property
    def _groups(self) -> np.ndarray:
        return np.array(clusters(self.prompts))

    def _rows(self, label: str | None, category: str | None) -> list[int]:
        return self.prompts.rows_where(label=label, category=category)

    def _hits(self, condition: str, outcome: str) -> np.ndarray:
        require_choice("condition", condition, self.conditions)
        require_choice("outcome", outcome, OUTCOMES)
        return np.array([reply["outcome"] == outcome for reply in self.replies[condition]])


def load_evaluation(path: PathLike) -> Evaluation:
    return Evaluation.from_json(storage.read_json(path, "evaluation"))


def verdicts(judge: Judge, replies: list[str], requests: list[str]) -> list[str]:
    outcomes = list(judge(replies, requests))
    if len(outcomes) != len(replies):
        raise InputError(
            f"The judge gave {len(outcomes)} verdicts for {len(replies)} replies. It must give one each."
        )
    for outcome in set(outcomes):
        require_choice("verdict from the judge", outcome, OUTCOMES)
    return list(map(str, outcomes))


def judged(evaluation: Evaluation, judge: Judge) -> Evaluation:
    """`evaluation` with everything that follows from the replies' text."""
    replies = {}
    for name, stored in evaluation.replies.items():
        texts = [reply["reply"] for reply in stored]
        replies[name] = [
            reply
            | {
                "outcome": outcome,
                "repetition": repetition(text),
                "coherence": coherence(text, reply["surprisal"]),
            }
            for reply, text, outcome in zip(
                stored, texts, verdicts(judge, texts, evaluation.prompts.texts), strict=True
            )
        ]
    settings = evaluation.settings | {"judge": getattr(judge, "__name__", type(judge).__name__)}
    return replace(evaluation, replies=replies, settings=settings)
