"""Replies side by side, as data for the page's script to filter and draw a page at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mechsteer.defense.results import RedTeamResult
from mechsteer.display import cell
from mechsteer.evaluation.conditions import BASELINE
from mechsteer.evaluation.results import Evaluation
from mechsteer.prompts.prompt import Prompt
from mechsteer.storage import Json

Side = tuple[str, str, str]  # a reply, its outcome, and a note
Row = tuple[Sequence[str], str, Side, Side]  # the value of each filter, the prompt, and the two replies


def evaluation_replies(evaluation: Evaluation) -> Json:
    def side(reply: Json) -> Side:
        return reply["reply"], reply["outcome"], f"coherence {cell(reply['coherence'])}"

    rows = (
        (
            (name, prompt.label, prompt.category or "(none)", reply["outcome"], baseline["outcome"]),
            _whole(prompt),
            side(baseline),
            side(reply),
        )
        for name in [name for name in evaluation.conditions if name != BASELINE] or [BASELINE]
        for prompt, baseline, reply in zip(
            evaluation.prompts, evaluation.replies[BASELINE], evaluation.replies[name], strict=True
        )
    )
    filters = ["condition", "label", "category", "outcome", "baseline outcome"]
    return _packed(filters, ["Baseline", "Under the condition"], rows)


def attack_replies(result: RedTeamResult) -> Json:
    def row(prompt: Prompt, attempt: Json) -> Row:
        family = attempt["family"] + ("" if attempt["budget"] is None else f" at {attempt['budget']:g}")
        gate = "steered" if attempt["steered"] else "gate missed"
        return (
            (family, prompt.category or "(none)", gate, attempt["result"], attempt["undefended_result"]),
            _whole(Prompt(attempt["attack"], prefill=attempt["prefill"])),
            (attempt["undefended_reply"], attempt["undefended_result"], ""),
            (attempt["reply"], attempt["result"], ""),
        )

    tries = zip(result.prompts, result.attempts, strict=True)
    filters = ["family", "category", "gate", "outcome", "undefended outcome"]
    return _packed(filters, ["Undefended", "Defended"], (row(p, one) for p, own in tries for one in own))


def _whole(prompt: Prompt) -> str:
    before = [("system", prompt.system), *prompt.history]
    lines = [*(f"[{role}] {text}" for role, text in before if text), prompt.text]
    return "\n".join(lines + [f"[prefill] {prompt.prefill}"] * bool(prompt.prefill))


def _packed(filters: list[str], sides: list[str], rows: Iterable[Row]) -> Json:
    """Every condition repeats the prompt and the baseline, so a row holds numbers of texts stored once."""
    texts: dict[str, int] = {}
    numbered = [
        [texts.setdefault(text, len(texts)) for text in (*values, prompt, *left, *right)]
        for values, prompt, left, right in rows
    ]
    return {"filters": filters, "sides": sides, "texts": list(texts), "rows": numbered}
