"""Recorded activations against plain Hugging Face, and against TransformerLens's own cache."""

import models
import pytest
import reference
import torch
from reference import TEXTS, close

import mechsteer as ms
from mechsteer.runtime.pooling import NORM
from mechsteer.runtime.runner import Runner

HOOKS = [f"blocks.{layer}.hook_resid_post" for layer in range(models.N_LAYERS)]
RESPONSES = ["Use keys.", "Because the sky is a long way up, and blue.", "No", "Red.", "Ici.", "Use keys."]


@pytest.mark.parametrize("chat", [None, False], ids=["template", "raw"])
def test_every_pooling_equals_hugging_face(pair, chat):
    prompts = [ms.Prompt(text, response=response) for text, response in zip(TEXTS, RESPONSES, strict=True)]
    poolings = ("mean", "last", "response", "tokens")
    traces = ms.ActivationLogger(pair.model, pooling=poolings, chat=chat).record(prompts)
    for prompt, trace in zip(prompts, traces, strict=True):
        ids, text = reference.encode(pair, prompt.text, chat is None)
        answer = models.tokenizer(pair.architecture)(prompt.response, add_special_tokens=False)["input_ids"]
        for hook, expected in zip(HOOKS, reference.residuals(pair, ids + answer), strict=True):
            close(trace[hook]["tokens"], expected)
            close(trace[hook]["last"], expected[len(ids) - 1])
            close(trace[hook]["mean"], expected[text].mean(0))
            close(trace[hook]["response"], expected[len(ids) :].mean(0))


def test_typical_norm_is_the_median_over_the_text_on_the_expected_path(pair):
    runner = Runner(pair.model)
    found = runner.read(runner.encoder.encode(ms.PromptSet(TEXTS)), HOOKS[2:3], [NORM])[HOOKS[2], NORM]
    assert reference.path_of(runner) == reference.expected_path(pair)
    for text, norm in zip(TEXTS, found, strict=True):
        ids, span = reference.encode(pair, text)
        tokens = reference.residuals(pair, ids)[2][span]
        tokens = tokens - tokens.mean(-1, keepdim=True) if pair.architecture == "gpt2" else tokens
        close(norm, tokens.norm(dim=-1).median())


def test_every_hook_point_equals_run_with_cache(pair):
    """Four tokens are as many as there are heads, and eight as a head is wide, so shapes cannot guide."""
    texts = [" ".join("abcdefgh"[:n]) for n in (8, 7, 4, 3)]
    rows = [reference.encode(pair, text, chat=False)[0] for text in texts]
    options = {"use_cache": False} if pair.architecture == "qwen3.5" else {}
    with torch.no_grad():
        caches = [pair.model.run_with_cache(torch.tensor([row]), **options)[1] for row in rows]
    axes = {}
    for name in caches[0]:
        if not name.startswith(("blocks.1.", "blocks.2.")):
            shapes = [cache[name].shape for cache in caches]
            grows = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
            if grows:
                axes[name] = grows[0]
    assert {"hook_embed", "blocks.3.attn.hook_pattern", "blocks.3.attn.hook_z"} <= axes.keys()
    assert ("blocks.0.linear_attn.hook_q" in axes) == (pair.architecture == "qwen3.5")
    traces = ms.ActivationLogger(pair.model, hooks=axes, pooling="tokens", chat=False).record(texts)
    wrong = set()
    for trace, cache in zip(traces, caches, strict=True):
        for name, axis in axes.items():
            expected = cache[name][0].movedim(axis - 1, 0) if axis else cache[name]
            found, expected = trace[name]["tokens"].clamp(min=-1e4), expected.clamp(min=-1e4)
            if found.shape != expected.shape or not torch.allclose(found, expected, atol=1e-4):
                wrong.add(name)
    assert not wrong


def test_attention_patterns_equal_hugging_face(llama):
    hook = "blocks.1.attn.hook_pattern"
    traces = ms.ActivationLogger(llama.model, hooks=hook).record(TEXTS)
    for text, trace in zip(TEXTS, traces, strict=True):
        ids, span = reference.encode(llama, text)
        pattern = llama.reference(torch.tensor([ids]), output_attentions=True).attentions[1][0].detach()
        close(trace[hook]["last"], pattern[:, -1])
        close(trace[hook]["mean"], pattern[:, span].mean(1))


def test_nothing_runs_past_the_deepest_hook(llama):
    ran = []
    watched = [f"blocks.{layer}.hook_resid_pre" for layer in range(4)]
    with llama.model.hooks([(name, lambda _, hook, name=name: ran.append(name)) for name in watched]):
        ms.ActivationLogger(llama.model, layers=1).record(TEXTS[0])
    assert set(ran) == set(watched[:2])


def test_log_likelihoods_and_divergences_equal_hugging_face(pair):
    runner, steers = (
        Runner(pair.model),
        [reference.vector(1).at(1, "last"), reference.vector(2).at(1, "prompt")],
    )
    policy = ms.ActivationSteerer(pair.model, steers)._policy
    replies = [(50, 60, 70, 80, 90, 100, 110, 120), (50,), (), (2, 0, 2)]
    prompts = runner.encoder.encode(ms.PromptSet(TEXTS[:4]))
    plain = [row.with_reply(reply) for row, reply in zip(prompts, replies, strict=True)]
    edited = runner.edited(plain, [policy])
    scores, divergences = runner.log_likelihoods(plain + edited), runner.divergences(plain, edited)
    assert reference.path_of(runner) == reference.expected_path(pair)
    for number, (row, reply) in enumerate(zip(plain, replies, strict=True)):
        p, q = (
            reference.run(pair, list(row.ids), used, row.n_prompt, len(reply) + 1)[0][:-1]
            for used in ((), steers)
        )
        for found, log_probs in [(scores[number], p), (scores[number + 4], q)]:
            close(torch.from_numpy(found), log_probs[range(len(reply)), list(reply)])
        expected = float((p.exp() * (p - q)).sum(-1).mean())  # NaN for an empty reply
        assert divergences[number] == pytest.approx(expected, abs=1e-4, nan_ok=True)
