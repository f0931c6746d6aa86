"""The calls that the user makes on the model inside `with`."""

import models
import pytest
import reference
import torch
from reference import TEXTS, close, vector

import mechsteer as ms
from mechsteer.runtime.wrappers import wrap

STEERS = [vector(0).at(0.5, "prompt"), vector(1).at(-1, "last"), vector(2).at(0.7)]
needs_bridge = pytest.mark.skipif(models.LENS == 2, reason="TransformerLens 2 has no bridge")
needs_cache = pytest.mark.skipif(models.BRIDGE_IGNORES_CACHE, reason="this bridge ignores its cache")
GREEDY = {"max_new_tokens": 5, "do_sample": False}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_forward(pair, side):
    ids, mask, rows = reference.batch(pair, TEXTS[1:4], side)
    with ms.ActivationSteerer(pair.model, STEERS):
        logits = pair.model(ids, attention_mask=mask)
    for found, real, row in zip(logits, mask.bool(), rows, strict=True):
        close(found[real][-3:].log_softmax(-1), reference.run(pair, row, STEERS, keep=3)[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_lists_of_strings(llama, side):
    for pair in (llama, models.shared("gpt2", llama.wrapper)):
        with ms.ActivationSteerer(pair.model, STEERS):
            logits, alone = pair.model(TEXTS[:3], padding_side=side), pair.model(TEXTS[1])
        close(
            alone[0].log_softmax(-1),
            reference.run(pair, reference.encode(pair, TEXTS[1], False)[0], STEERS)[0],
        )
        for text, found in zip(TEXTS, logits, strict=False):
            row = reference.encode(pair, text, chat=False)[0]
            own = found[: len(row)] if side == "right" else found[-len(row) :]
            close(own.log_softmax(-1), reference.run(pair, row, STEERS)[0])


def test_run_with_cache_and_hooks_see_steered_activations(llama):
    row, seen = reference.encode(llama, TEXTS[0])[0], []
    with ms.ActivationSteerer(llama.model, STEERS):
        cache = llama.model.run_with_cache(torch.tensor([row]))[1]
        llama.model.reset_hooks()
        llama.model.run_with_hooks(
            torch.tensor([row]), fwd_hooks=[("blocks.2.hook_resid_post", lambda x, hook: seen.append(x))]
        )
    expected = reference.residuals(llama, row, STEERS)
    close(torch.cat([cache[f"blocks.{layer}.hook_resid_post"] for layer in range(4)]), torch.stack(expected))
    close(seen[0][0], expected[2])


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "uncached"])
def test_generate(pair, cached):
    bridge = pair.wrapper in models.BRIDGES
    # TransformerLens 2 never masks padding in generate.
    ids, mask, rows = reference.batch(pair, TEXTS[:3] if models.LENS > 2 else TEXTS[:1])
    options = {"attention_mask": mask} if bridge else {"padding_side": "left"}
    options |= {**GREEDY, "use_past_kv_cache": cached, "verbose": False}
    with ms.ActivationSteerer(pair.model, STEERS):
        if bridge and cached and models.BRIDGE_IGNORES_CACHE:
            with pytest.raises(ms.MechsteerError, match="ignores the key-value cache"):
                pair.model.generate(ids, **options)
            return
        pair.model.generate(ids[:, -2:], **GREEDY, use_past_kv_cache=cached, verbose=False)
        written = pair.model.generate(ids, **options)[:, ids.shape[1] :]
    assert written.tolist() == [reference.greedy(pair, row, STEERS, 5) for row in rows]


@needs_bridge
@pytest.mark.parametrize("cached", [True, False], ids=["cached", "uncached"])
def test_hugging_face_generate(cached):
    pair = models.shared()
    ids, mask, rows = reference.batch(pair, TEXTS[:3])
    with ms.ActivationSteerer(pair.model, STEERS):
        options = {"attention_mask": mask, "use_cache": cached, **GREEDY}
        if cached and models.BRIDGE_IGNORES_CACHE:
            with pytest.raises(ms.MechsteerError, match="ignores the key-value cache"):
                pair.model.original_model.generate(ids, **options)
            return
        # hf_generate always uses the cache.
        for generate in (pair.model.original_model.generate, pair.model.hf_generate)[: 1 + cached]:
            written = generate(ids, **options)[:, ids.shape[1] :]
            assert written.tolist() == [reference.greedy(pair, row, STEERS, 5) for row in rows]


def test_generate_from_strings_is_right_or_refused(llama):
    rows = [reference.encode(llama, text, chat=False)[0] for text in TEXTS[:2]]
    options = {**GREEDY, "use_past_kv_cache": False, "verbose": False, "return_type": "tokens"}
    with ms.ActivationSteerer(llama.model, STEERS):
        if models.LENS > 2:
            written = llama.model.generate(TEXTS[:2], **options)[:, -5:]
            assert written.tolist() == [reference.greedy(llama, row, STEERS, 5) for row in rows]
        else:
            with pytest.raises(ms.MechsteerError, match="given padding"):
                llama.model.generate(TEXTS[:2], **options)


def test_generate_across_right_or_unmasked_padding_is_refused(llama):
    bridge = llama.wrapper in models.BRIDGES
    owner = llama.model.original_model if bridge else llama.model
    for side in ("left", "right"):
        ids, mask, _ = reference.batch(llama, TEXTS[:2], side)
        options = {"attention_mask": mask if side == "right" else mask | 1} if bridge else {}
        with (
            ms.ActivationSteerer(llama.model, STEERS),
            pytest.raises(ms.MechsteerError, match="given padding"),
        ):
            owner.generate(ids, **GREEDY, **options)


@needs_bridge
def test_beam_search_steers_every_beam():
    pair = models.shared()
    ids, mask, rows = reference.batch(pair, TEXTS[:2])
    options = {"num_beams": 2, "length_penalty": 0.0, "output_scores": True, "return_dict_in_generate": True}
    with wrap(pair.model).mend_cache(), ms.ActivationSteerer(pair.model, STEERS):
        found = pair.model.original_model.generate(ids, attention_mask=mask, **GREEDY, **options)
    for row, written, score in zip(
        rows, found.sequences[:, -5:].tolist(), found.sequences_scores, strict=True
    ):
        log_probs = reference.run(pair, row + written, STEERS, len(row), keep=6)[0]
        close(score, log_probs[range(5), written].sum(), 5e-4)


@pytest.mark.skipif(models.LENS < 4, reason="return_cache is newer")
def test_the_cache_that_generate_returns_tells_prompt_from_reply():
    pair = models.shared()
    row = reference.encode(pair, TEXTS[1])[0]
    with ms.ActivationSteerer(pair.model, STEERS):
        written, cache = pair.model.generate(torch.tensor([row]), **GREEDY, return_cache=True, verbose=False)
    expected = reference.residuals(pair, written[0].tolist(), STEERS, len(row))
    close(cache["blocks.3.hook_resid_post"][0], expected[3])


@needs_bridge
@needs_cache
def test_generate_from_a_cached_prefix():
    pair, steers = models.shared(), STEERS[1:2]
    row, inner = reference.encode(pair, TEXTS[0])[0], pair.model.original_model
    cache = inner(torch.tensor([row[:10]]), use_cache=True).past_key_values
    with ms.ActivationSteerer(pair.model, steers):
        written = inner.generate(torch.tensor([row]), past_key_values=cache, **GREEDY)
    assert written[0, len(row) :].tolist() == reference.greedy(pair, row, steers, 5)


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "uncached"])
def test_streaming(llama, cached):
    if not hasattr(llama.model, "generate_stream"):
        pytest.skip("this version does not stream")
    if cached and llama.wrapper in models.BRIDGES and models.BRIDGE_IGNORES_CACHE:
        pytest.skip("this bridge ignores its cache")
    row = reference.encode(llama, TEXTS[0])[0]
    options = {
        "use_past_kv_cache": cached,
        "verbose": False,
        "return_type": "tokens",
        "max_tokens_per_yield": 1,
    }
    with ms.ActivationSteerer(llama.model, STEERS):
        parts = []
        for part in llama.model.generate_stream(torch.tensor([row]), **GREEDY, **options):
            parts.append(part)
            close(
                llama.model(torch.tensor([row[:4]]))[0].log_softmax(-1),
                reference.run(llama, row[:4], STEERS)[0],
            )
    assert torch.cat(parts, 1)[0, -5:].tolist() == reference.greedy(llama, row, STEERS, 5)


def test_partial_passes(llama):
    rows = [reference.encode(llama, text)[0] for text in TEXTS[:2]]
    steers = [vector(2).at(1, "last")]
    with ms.ActivationSteerer(llama.model, steers):
        stopped = llama.model(torch.tensor(rows[:1]), stop_at_layer=3)
        close(stopped[0], reference.residuals(llama, rows[0], steers)[2])
        if llama.wrapper in models.BRIDGES and models.LENS == 3:
            return
        llama.model(torch.tensor(rows[:1]), stop_at_layer=2)
        resumed = llama.model(reference.residuals(llama, rows[1])[1][None], start_at_layer=2)
    close(resumed[0].log_softmax(-1), reference.run(llama, rows[1], steers)[0])


def test_nested_steerers_apply_in_order_and_leave_in_turn(llama):
    outer, inner = vector(1).at(2, "last"), vector(1).at(1, op="remove")
    row = reference.encode(llama, TEXTS[1])[0]

    def require(*steers):
        close(llama.model(torch.tensor([row]))[0].log_softmax(-1), reference.run(llama, row, steers)[0])

    with ms.ActivationSteerer(llama.model, outer) as first:
        with ms.ActivationSteerer(llama.model, [inner, STEERS[2]]) as second:
            require(outer, inner, STEERS[2])
            expected = [reference.reply(llama, TEXTS[1], [outer, inner, STEERS[2]])]
            assert first.generate(TEXTS[1], 6) == second.generate(TEXTS[1], 6) == expected
        require(outer)
        with pytest.raises(ms.MechsteerError, match="already active"), first:
            pass
        require(outer)
    require()


def test_a_logger_inside_a_steerer_records_steered_activations_and_says_so(pair):
    logger = ms.ActivationLogger(pair.model, pooling="tokens")
    with ms.ActivationSteerer(pair.model, STEERS):
        traces = logger.record(TEXTS)
    assert [steer["positions"] for steer in traces.steering] == ["prompt", "last", "all"]
    assert not logger.record(TEXTS[0]).steering
    for text, trace in zip(TEXTS, traces, strict=True):
        found = torch.stack([trace[hook]["tokens"] for hook in logger.hooks])
        expected = torch.stack(reference.residuals(pair, reference.encode(pair, text)[0], STEERS))
        close(found - found.mean(-1, keepdim=True) if pair.centred else found, expected)


@pytest.mark.parametrize("op", ["add", "remove", "set", "cap", "add_keep_norm"])
def test_gradients_flow_through_edits(llama, op):
    steer, (ids, mask, rows) = vector(1).at(0.5, "last", op=op), reference.batch(llama, TEXTS[:2], "right")
    with torch.enable_grad():
        nudge = torch.zeros(models.D_MODEL, requires_grad=True)
        with ms.ActivationSteerer(llama.model, steer):
            with torch.inference_mode():  # must leave nothing behind that autograd refuses
                llama.model(ids, attention_mask=mask)
            hooks = [("blocks.0.hook_resid_post", lambda x, hook: x + nudge)]
            logits = llama.model.run_with_hooks(ids, attention_mask=mask, fwd_hooks=hooks)
        [found] = torch.autograd.grad(logits[1, len(rows[1]) - 1].log_softmax(-1)[7], nudge)
    probe = vector(0)
    up, down = (reference.run(llama, rows[1], [probe.at(h), steer], keep=1)[0][0, 7] for h in (2e-3, -2e-3))
    assert float(found @ probe.direction) == pytest.approx(float(up - down) / 4e-3, rel=0.02, abs=2e-3)
