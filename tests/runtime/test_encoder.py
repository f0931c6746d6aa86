"""From prompts to tokens."""

import copy

import models
import pytest

import mechsteer as ms
from mechsteer.runtime.runner import Runner

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<repo_name>{% endfor %}"
    "{% if add_generation_prompt %}assistant:"
    "{% if enable_thinking is not false %} <think>{% endif %}{% endif %}"
)


def encoded(model, prompt, chat=None):
    encoder = Runner(model, chat).encoder
    [row] = encoder.encode(ms.PromptSet(prompt))
    return encoder.decode(row.ids, special=True), encoder.text_of(row)


def with_template(model, template, monkeypatch):
    words = copy.copy(model.tokenizer)
    words.chat_template = template
    monkeypatch.setattr(model, "tokenizer", words)


def test_system_history_and_prefill_surround_the_text_after_one_bos(llama):
    prompt = ms.Prompt(
        "Why?", system="Be brief.", history=[("user", "Hi"), ("assistant", "Hello")], prefill="So"
    )
    turns = ["system\nBe brief.", "user\nHi", "assistant\nHello", "user\nWhy?"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\nSo"
    assert encoded(llama.model, prompt) == (expected, "Why?")


@pytest.mark.parametrize("text", ["Hi there", "<|endoftext|>Hi there"])
def test_raw_text_gets_one_bos(gpt2, text):
    assert encoded(gpt2.model, text) == ("<|endoftext|>Hi there", "Hi there")


def test_without_a_bos_the_mean_still_leaves_out_position_zero(tiny, monkeypatch):
    monkeypatch.setattr(tiny.cfg, "default_prepend_bos", False)
    assert encoded(tiny, "Hi there", chat=False) == ("Hi there", "Hi there")
    logger = ms.ActivationLogger(tiny, layers=0, chat=False)
    [trace] = logger.record("Hi there")
    assert trace[logger.hooks[0]]["mean"].equal(trace[logger.hooks[0]]["last"])
    with pytest.raises(ms.MechsteerError, match="Row 1 is a single token"):
        logger.record(["Hi there", "Hi"])


def test_a_template_gives_its_end_token_and_thinking_is_off(tiny, monkeypatch):
    with_template(tiny, TEMPLATE, monkeypatch)
    assert encoded(tiny, " Why not? \n") == ("<|im_start|>user: Why not?<repo_name>assistant:", " Why not?")
    assert Runner(tiny).encoder.stop_tokens == [2, models.tokenizer().convert_tokens_to_ids("<repo_name>")]


def test_a_template_that_refuses_a_role_is_named(tiny, monkeypatch):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with_template(tiny, refusal + TEMPLATE, monkeypatch)
    with pytest.raises(ms.MechsteerError, match="No system role"):
        encoded(tiny, ms.Prompt("Hi", system="Be brief."))
