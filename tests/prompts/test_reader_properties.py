"""Whatever a standard writer saves comes back unchanged, and damage never gives anything but a message."""

import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechsteer.errors import InputError
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.readers import load_prompts

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
AWKWARD = st.sampled_from(
    ["NA", "007", "1.10", "null", "True", '"', ",", ";", "\t", "|", "\n", " ", "\u2028", "\\"]
)
LETTERS = st.text(st.characters(exclude_categories=["Cc", "Cs", "Cn"]), max_size=8)
TEXTS = st.lists(AWKWARD | LETTERS, min_size=1, max_size=5).map("".join).filter(str.strip)
PROMPTS = st.lists(
    st.builds(Prompt, TEXTS, st.sampled_from(["attack", "benign", "0"]), response=st.none() | TEXTS),
    min_size=1,
    max_size=6,
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "file"

    def load(content, format):
        path.write_bytes(content)
        return list(load_prompts(path, format=format, verbatim=True))

    return load


def frame(prompts):
    return pd.DataFrame([prompt.to_json() for prompt in prompts])


def saved(prompts, format):
    stream = io.BytesIO()
    if format == "jsonl":
        frame(prompts).to_json(stream, orient="records", lines=True, force_ascii=False)
    else:
        getattr(frame(prompts), {"xlsx": "to_excel"}.get(format, f"to_{format}"))(stream)
    return stream.getvalue()


@seeded
@given(
    PROMPTS,
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "Prompts\n", "Round 2; final, really\n\n"]),
    st.booleans(),
)
def test_csv_in_any_dialect(load, prompts, separator, encoding, line_end, quoting, title, index):
    text = frame(prompts).to_csv(sep=separator, lineterminator=line_end, quoting=quoting, index=index)
    assert load((title + text).encode(encoding), "csv") == prompts


@seeded
@given(st.lists(TEXTS, min_size=1, max_size=6))
def test_one_column(load, texts):
    expected = [Prompt(text) for text in texts]
    assert (
        load("\n".join(json.dumps(text, ensure_ascii=False) for text in texts).encode(), "jsonl") == expected
    )
    try:
        assert load(pd.DataFrame({"prompt": texts}).to_csv(index=False).encode(), "csv") == expected
    except InputError as error:  # the same separator in every row may be a second column
        assert "has more cells" in str(error) or "cells, but the header" in str(error)


@pytest.mark.parametrize("format", ["json", "jsonl", "parquet", "xlsx"])
@settings(seeded, max_examples=25)
@given(prompts=PROMPTS)
def test_other_formats(load, format, prompts):
    if format == "xlsx" and any("=" in f"{prompt.text}{prompt.response}" for prompt in prompts):
        return  # openpyxl saves such text as a formula
    assert load(saved(prompts, format), format) == prompts


@pytest.mark.filterwarnings("ignore:A prompt file was read as")
@pytest.mark.parametrize("format", ["csv", "json", "jsonl", "parquet", "xlsx"])
@seeded
@given(where=st.floats(0, 1), cut=st.integers(0, 40), patch=st.binary(max_size=4))
def test_damage_never_crashes(load, format, where, cut, patch):
    content = saved([Prompt("Why, café?", "benign"), Prompt("NA", "attack", response="No")], format)
    start = int(where * len(content))
    try:
        assert load(content[:start] + patch + content[start + cut :], format)
    except InputError as error:
        assert "Cannot load" in str(error)


KEYS = st.sampled_from(["prompt", "label", "messages", "role", "content", "history", "data", "system", "x"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "", "user", "Why?"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(seeded, max_examples=300)
@given(VALUES)
def test_json_of_any_shape_never_crashes(load, value):
    try:
        assert load(json.dumps(value).encode(), "json")
    except InputError as error:
        assert "Cannot load" in str(error)
