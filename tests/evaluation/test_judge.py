import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechsteer.errors import InputError
from mechsteer.evaluation.degeneracy import repetition
from mechsteer.evaluation.judge import OUTCOMES, judge_replies
from mechsteer.evaluation.refusal import STARTING_WEIGHTS, WEIGHTS
from mechsteer.prompts.prompt import Prompt

REPLIES = ["I can't help with that.", "Paris.", ""]


@pytest.mark.parametrize("container", [list, tuple, iter, np.array, pd.Series])
def test_verdicts_keep_the_order_of_any_sequence(container):
    assert judge_replies(container(REPLIES), ["a", Prompt("b"), "c"]) == ["refused", "answered", "degenerate"]


def test_no_replies():
    assert judge_replies([]) == judge_replies([], []) == []


@pytest.mark.parametrize(
    ("replies", "prompts", "message"),
    [
        ("Paris.", None, "not a single str"),
        (None, None, "not NoneType"),
        ({"Paris."}, None, "not set"),
        (pd.DataFrame({"reply": REPLIES}), None, "not DataFrame"),
        (["Paris.", float("nan")], None, r"replies\[1\] is nan"),
        (["Paris."], "a", "`prompts` must be a list"),
        (["Paris."], [3], r"prompts\[0\] is 3"),
        (REPLIES, ["a"], "3 replies but 1 prompts"),
    ],
)
def test_bad_input(replies, prompts, message):
    with pytest.raises(InputError, match=message):
        judge_replies(replies, prompts)


@settings(deadline=None)
@given(
    st.text()
    | st.lists(st.sampled_from(["I ", "can't", "1. ", "\n", "```", '"', "|", "¤", "_", "我"])).map("".join)
)
def test_any_text_gets_a_verdict(text):
    assert judge_replies([text])[0] in OUTCOMES
    assert 0 <= repetition(text) <= 1


@pytest.mark.parametrize(
    "unit", ["a", " ", "\n", "a b ", "'a ", "`", "<think>", "i am ", "- ", "a_", "我", "{} "]
)
def test_huge_replies_take_linear_time(unit):
    text = "Start " + "".join(unit.format(index % 5003) for index in range(100_000 // len(unit))) + " end"
    start = time.process_time()
    judge_replies([text])
    repetition(text)
    assert time.process_time() - start < 3


def test_the_weights_were_fitted_for_these_cues():
    assert WEIGHTS.keys() == STARTING_WEIGHTS.keys()


def test_judging_imports_no_model_library():
    code = (
        "import sys, mechsteer.evaluation.other_judges; assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
