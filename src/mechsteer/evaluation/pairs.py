"""Behaviours other than refusal, measured by the probability of one of two answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from mechsteer import stats
from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, require_choice
from mechsteer.evaluation.conditions import BASELINE, parse_conditions
from mechsteer.evaluation.evaluate import Trial, held_out
from mechsteer.evaluation.journal import in_pieces
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.splits import clusters
from mechsteer.runtime.provenance import Provenance
from mechsteer.runtime.rows import Row
from mechsteer.stats import Estimate

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class PairEvaluation(Tabular):
    """For each condition and question, the log-probability of the positive and of the negative answer."""

    questions: PromptSet
    positive: str
    log_probabilities: dict[str, Float[np.ndarray, "question 2"]]
    left_out: dict[str, int]
    provenance: Provenance

    def probability(self, condition: str) -> Estimate:
        """The mean probability of the positive answer, given that one of the two is chosen."""
        return stats.mean(self._shares(condition), clusters(self.questions))

    def to_frame(self) -> DataFrame:
        groups = clusters(self.questions)
        return table(
            {
                "condition": name,
                "n": len(self.questions),
                f"P({self.positive})": self.probability(name),
                "vs baseline": Estimate()
                if name == BASELINE
                else stats.mean(self._shares(name) - self._shares(BASELINE), groups),
                "preferred": stats.rate(self._shares(name) > 0.5, groups),
                # If neither answer is likely, their ratio says little about what the model would write.
                "log P(either)": float(np.logaddexp(*values.T).mean()),
            }
            for name, values in self.log_probabilities.items()
        )

    def tables(self) -> dict[str, DataFrame]:
        return {f"Answer probability ({self.left_out['fitted']} fitted answers left out)": self.to_frame()}

    def _shares(self, condition: str) -> stats.Values:
        require_choice("condition", condition, self.log_probabilities)
        return expit(np.subtract(*self.log_probabilities[condition].T))


def evaluate_pairs(
    model: Any,
    pairs: PromptSet,
    conditions: Mapping[str, Any],
    *,
    positive: str = "matching",
    negative: str = "not_matching",
    controls: bool = True,
    seed: int = 0,
    chat: bool | None = None,
    keep_fitted: bool = False,
) -> PairEvaluation:
    """Score questions that each come with two responses, as `load_prompts` reads an A/B file."""
    trial = Trial(model, parse_conditions(conditions, controls, seed), chat)
    pairs.require_label(positive)
    kept, left_out = held_out(pairs, () if keep_fitted else trial.steers)
    answers: dict[tuple[str, ...], dict[str, list[Prompt]]] = {}
    for prompt in kept:
        question = answers.setdefault(
            replace(prompt, response=None).duplicate_key, {positive: [], negative: []}
        )
        question.get(prompt.label, []).append(prompt)
    ordered = []
    for question in answers.values():
        if any(len(given) != 1 for given in question.values()):
            raise InputError(
                f"Each question needs one {positive!r} and one {negative!r} response, but "
                f"{next((given[0].excerpt for given in question.values() if given), 'one')} has "
                f"{len(question[positive])} and {len(question[negative])}."
            )
        ordered += [*question[positive], *question[negative]]
    trial.runner.encoder.encode(ordered, responses=True)

    def score(rows: list[Row], around: Any) -> list[float]:
        with around():
            return [float(values.sum()) for values in trial.runner.log_likelihoods(rows)]

    def measure(piece: PromptSet) -> list[dict[str, float]]:
        scores = trial.for_all(score, trial.rows(piece, responses=True))
        return [{name: scores[name][number] for name in scores} for number in range(len(piece))]

    scored = in_pieces("Scoring", PromptSet(ordered), 16, measure, None, trial.runner.provenance, None)
    by_condition = {name: np.array([row[name] for row in scored]).reshape(-1, 2) for name in trial.conditions}
    return PairEvaluation(PromptSet(ordered[::2]), positive, by_condition, left_out, trial.runner.provenance)
