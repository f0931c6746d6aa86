"""What can be reached without understanding a prompt: by its length, its words, or chance."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float

from mechsteer import stats
from mechsteer.prompts.splits import Split
from mechsteer.stats import Estimate
from mechsteer.traces.trace_set import Column
from mechsteer.vectors.directions import Contrast, project, weighted_sums

_N_SHUFFLES = 20


def fit_bag_of_words(
    texts: Sequence[str], is_positive: Bool[np.ndarray, " text"]
) -> Callable[[Sequence[str]], Float[np.ndarray, " text"]]:
    """A scorer of texts: logistic regression on TF-IDF."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    classifier = LogisticRegression(C=10, class_weight="balanced", solver="liblinear", random_state=0)
    return make_pipeline(words, classifier).fit(texts, is_positive).decision_function


def surface_baselines(split: Split[Contrast], column: Column, seed: int) -> dict[str, Estimate]:
    """Test AUC of each baseline, fitted on the training prompts."""
    train, test = split.train, split.test
    train_texts, test_texts = (
        [
            (prompt.response or "") if column[1] == "response" else prompt.text
            for prompt in part.traces.prompts
        ]
        for part in (train, test)
    )
    sign = 1 if stats.auc(list(map(len, train_texts)), train.is_positive) >= 0.5 else -1
    scores = {
        "length": np.array([sign * len(text) for text in test_texts]),
        "bag of words": fit_bag_of_words(train_texts, train.is_positive)(test_texts),
    }
    found = {name: stats.auc(values, test.is_positive, test.groups) for name, values in scores.items()}
    return found | {"shuffled labels": _shuffled(train, test, column, seed)}


def _shuffled(train: Contrast, test: Contrast, column: Column, seed: int) -> Estimate:
    """The mean AUC of a difference of means when labels are shuffled, and the range that holds 95% of it."""
    rng = np.random.default_rng(seed)
    labels = np.array([rng.permutation(train.is_positive) for _ in range(_N_SHUFFLES)])
    weights = np.where(labels, 1 / train.is_positive.sum(), -1 / (~train.is_positive).sum())
    scores = project(test.traces, weighted_sums(train.traces, [column], torch.from_numpy(weights)))[column]
    areas = np.array([stats.auc(values, rng.permutation(test.is_positive)) for values in scores])
    low, high = np.clip(areas.mean() + np.array([-2, 2]) * areas.std(ddof=1), 0, 1)
    return Estimate(areas.mean(), low, high, len(test.traces))
