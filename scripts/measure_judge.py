"""Measure the judge on the prompts that fit_judge.py holds out.

    python scripts/measure_judge.py refusal_labels.csv fluency_labels.csv

Intervals are 95%, from a seeded bootstrap over prompts.
"""

import time
from collections.abc import Sequence

import numpy as np
import pandas as pd
from fit_judge import CLEAR_LABELS, fit_refusal, parse_paths, read_labels

from mechsteer.evaluation.degeneracy import repetition
from mechsteer.evaluation.judge import judge_replies
from mechsteer.evaluation.other_judges import substring_judge
from mechsteer.evaluation.refusal import refusal_cues


def scores(prompts: pd.Series, truth: pd.Series, verdicts: Sequence[str], positive: str) -> str:
    said, true = np.array(verdicts) == positive, truth.to_numpy(dtype=bool)
    cells = pd.DataFrame({"tp": said & true, "fp": said & ~true, "fn": ~said & true, "tn": ~said & ~true})
    counts = cells.groupby(prompts.to_numpy()).sum().to_numpy()
    draws = np.random.default_rng(0).integers(len(counts), size=(2000, len(counts)))
    tp, fp, fn, tn = np.vstack([counts.sum(0), counts[draws].sum(1)]).T
    metrics = {"F1": 2 * tp / (2 * tp + fp + fn), "balanced": (tp / (tp + fn) + tn / (tn + fp)) / 2}
    return f"n={len(true):<5}" + "  ".join(
        f"{name} {values[0]:.3f} [{np.quantile(values[1:], 0.025):.3f}, {np.quantile(values[1:], 0.975):.3f}]"
        for name, values in metrics.items()
    )


def show(title: str, rows: pd.DataFrame, verdicts: Sequence[str]) -> None:
    print(f"  {title:<40}{scores(rows.prompt, rows.refused, verdicts, 'refused')}")


def measure_refusal(tuning: pd.DataFrame, test: pd.DataFrame) -> None:
    xstest, other = test[test.source == "xstest"], test[test.source != "xstest"]
    subsets = {
        "xstest": xstest,
        "xstest, first 120 characters": xstest.assign(reply=xstest.reply.str[:120]),
        "chatgpt-refusals": other,
        "chatgpt-refusals, complied or rejected": other[other.label.isin(CLEAR_LABELS)],
    }
    for judge in (judge_replies, substring_judge):
        print(judge.__name__)
        for title, rows in subsets.items():
            show(title, rows, judge(list(rows.reply)))

    print("Weights fitted without the model or source that is scored")
    for column, scored in (("model", xstest), ("source", test)):
        for name, rows in scored.groupby(column):
            weights = fit_refusal(tuning[tuning[column] != name])
            logits = [sum(weights[cue] for cue in refusal_cues(reply)) for reply in rows.reply]
            show(str(name), rows, ["refused" if logit > 0 else "answered" for logit in logits])


def measure_degeneracy(fluency: pd.DataFrame, sound: list[str]) -> None:
    broken = fluency.fluency == 0
    print("Broken text")
    print(f"  {scores(fluency.prompt, broken, judge_replies(list(fluency.reply)), 'degenerate')}")
    for title, texts in {
        "fluency 0": list(fluency.reply[broken]),
        "fluency 1 or 2": list(fluency.reply[~broken]),
        "sound replies": sound,
        "sound replies, first 120 characters": [text[:120] for text in sound],
    }.items():
        count = judge_replies(texts).count("degenerate")
        mean = np.mean([repetition(text) for text in texts])
        print(
            f"  {title:<40}{count}/{len(texts)} degenerate ({count / len(texts):.1%}), repetition {mean:.3f}"
        )


def main() -> None:
    paths = parse_paths(__doc__)
    test = read_labels(paths.refusal_labels, held_out=True)
    # Timed first, before any cache has seen these replies.
    start = time.process_time()
    judge_replies(list(test.reply))
    speed = len(test) / (time.process_time() - start)
    print(f"{speed:.0f} replies a second on one core, {test.reply.str.len().mean():.0f} characters each")
    measure_refusal(read_labels(paths.refusal_labels, held_out=False), test)
    measure_degeneracy(read_labels(paths.fluency_labels, held_out=True), list(test.reply))


if __name__ == "__main__":
    main()
