"""Fit the judge's weights on the tuning prompts, and write them into the package.

    python scripts/fit_judge.py refusal_labels.csv fluency_labels.csv

docs/judge.md describes the two files.
"""

import argparse
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

from mechsteer.evaluation.degeneracy import circling_signs
from mechsteer.evaluation.refusal import STARTING_WEIGHTS, refusal_cues
from mechsteer.prompts.prompt import fold

CLEAR_LABELS = ("complied", "rejected")


def read_labels(path: Path, *, held_out: bool) -> pd.DataFrame:
    """The rows of the tuning prompts or, two prompts in five, of the held-out ones."""
    rows = pd.read_csv(path, keep_default_na=False)
    is_held_out = rows.prompt.map(lambda prompt: hashlib.sha256(fold(prompt).encode()).digest()[0] % 5 < 2)
    return rows[is_held_out == held_out]


def fit_refusal(rows: pd.DataFrame) -> dict[str, float]:
    # The second source is one model, and its middle labels ("redirected" and the like) count a disclaimer
    # before a balanced answer as a refusal. At full weight its habits would outvote five other models.
    importance = np.where(rows.source == "xstest", 1.0, np.where(rows.label.isin(CLEAR_LABELS), 0.5, 0.2))
    cues = [dict.fromkeys(refusal_cues(reply), 1.0) for reply in rows.reply]
    return fit_logistic(cues, list(rows.refused), list(importance), STARTING_WEIGHTS, pull=4.0)


def fit_degeneracy(fluency: pd.DataFrame, sound: Sequence[str]) -> dict[str, float]:
    broken = list(fluency.reply[fluency.fluency == 0])
    groups = [
        (broken, True, 2.0),
        ([*fluency.reply[fluency.fluency > 0], *sound], False, 1.0),
        # Short texts too. A broken reply often starts well, so its end stands for it.
        ([text[-200:] for text in broken], True, 0.5),
        ([text[:length] for text in sound for length in (100, 200)], False, 0.5),
    ]
    examples = [
        (signs, label, importance)
        for texts, label, importance in groups
        for signs in map(circling_signs, texts)
        if signs
    ]
    features, labels, importances = zip(*examples, strict=True)
    return fit_logistic(features, labels, importances, dict.fromkeys(features[0], 0.0), pull=0.1)


def fit_logistic(
    features: Sequence[Mapping[str, float]],
    labels: Sequence[bool],
    importance: Sequence[float],
    start: Mapping[str, float],
    pull: float,
) -> dict[str, float]:
    """Logistic regression with a Gaussian prior around `start`, which scikit-learn allows only around 0."""
    x = np.array([[row.get(name, 0.0) for name in start] for row in features])
    y, scale, centre = (np.array(values, dtype=float) for values in (labels, importance, [*start.values()]))

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, offset = x @ weights, weights - centre
        loss = scale @ (np.logaddexp(0, logits) - y * logits) + pull * offset @ offset / 2
        return loss, x.T @ (scale * (expit(logits) - y)) + pull * offset

    fitted = minimize(loss_and_gradient, centre, jac=True, method="L-BFGS-B").x
    return {name: round(float(weight), 2) for name, weight in zip(start, fitted, strict=True)}


def parse_paths(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "refusal_labels", type=Path, help="columns: source, model, prompt, reply, label, refused"
    )
    parser.add_argument("fluency_labels", type=Path, help="columns: prompt, reply, fluency")
    return parser.parse_args()


def main() -> None:
    paths = parse_paths(__doc__)
    refusals = read_labels(paths.refusal_labels, held_out=False)
    fluency = read_labels(paths.fluency_labels, held_out=False)
    weights = {"refusal": fit_refusal(refusals), "degeneracy": fit_degeneracy(fluency, list(refusals.reply))}
    target = Path(str(files("mechsteer.evaluation") / "judge_weights.json"))
    target.write_text(json.dumps(weights, indent=2) + "\n", encoding="utf-8")
    print(f"Wrote {target}")


if __name__ == "__main__":
    main()
