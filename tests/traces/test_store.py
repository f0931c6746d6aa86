"""What `load_traces` gives after several recordings. No model: a trace is a number read from its text."""

import tempfile
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import provenance

from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.traces.shards import Recording, pack
from mechsteer.traces.store import TraceStore, load_traces

HOOK = "blocks.0.hook_resid_post"
RECORDING = Recording((HOOK,), ("last", "tokens"), provenance(2), [])
a, b, c = (Prompt(text) for text in "abc")
a1, a2, a_web = Prompt("a", group="1"), Prompt("a", group="2"), Prompt("a", category="web")

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
prompts = st.builds(
    Prompt,
    text=st.sampled_from(["a", "A", "bb", "é\n😀", "007", '"q"']),
    response=st.sampled_from([None, "yes"]),
    group=st.sampled_from([None, "1", "2"]),
    history=st.sampled_from([(), (("user", "hi"), ("assistant", "hello"))]),
)
lists = st.lists(prompts, min_size=1, max_size=12)


def tokens(prompt):
    return torch.full((len(prompt.text), 2), float(int(prompt.content_key[:5], 16)))


def stored(calls, shard_size=2):
    """The prompts of a folder after these calls, once every trace is seen to be its prompt's own."""
    with tempfile.TemporaryDirectory() as folder:
        for call in calls:
            store = TraceStore.for_writing(folder, RECORDING, PromptSet(call))
            missing = list({p.content_key: p for p in reversed(call) if p.content_key not in store}.values())
            for start in range(0, len(missing), shard_size):
                values = list(map(tokens, chunk := missing[start : start + shard_size]))
                store.write(chunk, pack({(HOOK, "tokens"): values, (HOOK, "last"): [v[-1] for v in values]}))
        traces = load_traces(folder)
        for prompt, trace, last in zip(traces.prompts, traces, traces.activations(0), strict=True):
            assert torch.equal(trace[HOOK]["tokens"], tokens(prompt))
            assert torch.equal(last, tokens(prompt)[-1])
        return list(traces.prompts)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param([[b, a], [b, a]], [b, a], id="the same list twice"),
        pytest.param([[b], [a]], [b, a], id="A then B"),
        pytest.param([[b], [a, b, c]], [b, a, c], id="A then more"),
        pytest.param([[a, b, a], [a]], [a, b, a], id="duplicates stay"),
        pytest.param([[a], [a, b, a]], [a, b, a], id="a duplicate is added"),
        pytest.param([[a1, a2], [a1, a2]], [a1, a2], id="two groups, twice"),
        pytest.param([[a1], [a2]], [a1, a2], id="two groups in turn"),
        pytest.param([[a, b], [a_web]], [a_web, b], id="a category is added"),
        pytest.param([[a_web], [a]], [a], id="a category is removed"),
        pytest.param([[a, a_web], [a, a_web]], [a, a_web], id="two categories, twice"),
    ],
)
def test_what_a_folder_holds(calls, expected):
    assert stored(calls) == expected


@seeded
@given(lists, st.integers(0, 12), st.integers(1, 5))
def test_recording_a_beginning_first_or_a_list_again_changes_nothing(whole, cut, shard_size):
    assert stored([whole[:cut], whole, whole[::-1], whole[cut:]], shard_size) == whole


@seeded
@given(st.lists(lists, min_size=1, max_size=4))
def test_a_folder_holds_each_prompt_as_often_as_any_one_call_did(calls):
    found, most = stored(calls), Counter()
    for call in calls:
        most |= Counter(call)
    assert Counter(found) == most
    assert found[: len(calls[0])] == calls[0]
