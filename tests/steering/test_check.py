"""check_model passes on sound models, and each of its checks fails on a model with that fault."""

import copy

import models
import pytest
import reference
import torch

import mechsteer as ms
from mechsteer.runtime import hooks, live, padded
from mechsteer.runtime.wrappers import wrap
from mechsteer.steering.check import check_model, show_tokens

OWN_CACHE = "the model's own cache works"


def failures(model, *prompt):
    report = check_model(model, *prompt)
    failed = {row["check"] for row in report.rows if not row["passed"]}
    assert report.passed == (not failed)
    assert f"{8 - len(failed)} of 8 checks passed" in repr(report)
    return failed


def always(pair):
    return {OWN_CACHE} if pair.wrapper in models.BRIDGES and models.BRIDGE_IGNORES_CACHE else set()


@pytest.fixture
def plain():
    """A model that takes the padded path on every version."""
    return models.shared("gemma2", models.WRAPPERS[-1])


def test_sound_models_pass(pair):
    assert failures(pair.model) == always(pair)


def test_a_doubled_bos_fails(plain, monkeypatch):
    words = copy.copy(plain.model.tokenizer)
    words.chat_template = "{{ bos_token }}" + words.chat_template
    monkeypatch.setattr(plain.model, "tokenizer", words)
    assert failures(plain.model, "Hello") == {"one BOS"}


def test_a_dead_hook_fails(plain, monkeypatch):
    kind = type(wrap(plain.model))
    point, dead = kind.point, torch.nn.Identity()
    monkeypatch.setattr(kind, "point", lambda self, name: dead if ".3." in name else point(self, name))
    assert failures(plain.model) == {"hooks fire"}


def test_a_hook_that_undoes_steering_fails(plain):
    with plain.model.hooks([("blocks.2.hook_resid_post", lambda x, hook: torch.ones_like(x))]):
        assert failures(plain.model) == {"hooks fire"}


def test_unmasked_padding_fails(plain, monkeypatch):
    kind = type(wrap(plain.model))
    forward = kind.forward
    monkeypatch.setattr(
        kind, "forward", lambda self, ids, mask, cache: forward(self, ids, mask * 0 + 1, cache)
    )
    assert failures(plain.model) == {"batched equals single"}


def test_a_cache_that_holds_wrong_values_fails(plain, monkeypatch):
    kind = type(wrap(plain.model))
    forward = kind.forward

    def garbled(self, ids, mask, cache):
        return forward(self, ids + (ids.shape[1] == 1), mask, cache)

    monkeypatch.setattr(kind, "forward", garbled)
    assert failures(plain.model) == {"cached equals uncached", OWN_CACHE}


def test_a_path_that_differs_from_the_models_own_fails(plain, monkeypatch):
    monkeypatch.setattr(padded, "attached", lambda point, _, *a, **k: hooks.attached(point, [], *a, **k))
    assert failures(plain.model) == {"fast path equals plain"}


@pytest.mark.skipif(models.LENS == 2, reason="a HookedTransformer has no dropout")
def test_dropout_fails():
    pair, state = models.build("gpt2"), torch.get_rng_state()
    pair.model.original_model.train()
    assert failures(pair.model) == {"strength 0 equals baseline"} | always(pair)
    assert torch.get_rng_state().equal(state)


def test_a_hook_left_behind_fails(plain, monkeypatch):
    left = []

    def leaky(module, fn, first):
        left.append(hooks.on_output(module, lambda _: None))
        return hooks.on_output(module, fn, first=first)

    monkeypatch.setattr(live, "on_output", leaky)
    try:
        assert failures(plain.model) == {"hooks are removed"}
    finally:
        for handle in left:
            handle.remove()


def test_checking_inside_a_steerer_is_refused(tiny):
    with (
        ms.ActivationSteerer(tiny, reference.vector(1).at(1)),
        pytest.raises(ms.MechsteerError, match="outside"),
    ):
        check_model(tiny)


def test_show_tokens(tiny):
    frame = show_tokens(tiny, ms.Prompt("Why is that?", response="It just is."))
    text = {name: "".join(frame.token[frame[name]]) for name in frame.columns[2:]}
    assert (text["read_mean"], text["read_last"], text["read_response"]) == (
        "Why is that?",
        "\n",
        "It just is.",
    )
    assert text["steer_last"] == "\nIt just is."
    assert text["steer_prompt"].endswith("Why is that?<|im_end|>\n<|im_start|>assistant\n")
    assert text["steer_all"] == text["read_tokens"] == text["steer_prompt"] + "It just is."
    assert list(show_tokens(tiny, "Why is that?", chat=False).token[1:]) == ["Why", " is", " that", "?"]
