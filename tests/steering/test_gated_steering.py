"""Gates decide row by row from unsteered activations, in our generate and in the user's calls."""

import models
import pytest
import reference
import torch
from reference import TEXTS, close, vector

import mechsteer as ms
from mechsteer.runtime.wrappers import wrap


def monitor(pair, layer=3, pooling="last", seed=0):
    """A monitor that half of the prompts trip, and which those are by the reference."""
    axis = vector(layer, seed).direction
    axis, scores = axis - axis.mean(), []
    for text in TEXTS:
        ids, span = reference.encode(pair, text)
        tokens = reference.residuals(pair, ids)[layer]
        scores.append(
            float((tokens[-1] if pooling == "last" else tokens[span].mean(0)) @ axis / (axis @ axis))
        )
    threshold = sum(sorted(scores)[2:4]) / 2
    aimed = ms.SteeringVector(axis, layer, origin=0 * axis, details={"pooling": pooling})
    return ms.Monitor((aimed,), threshold, 0.01, 0.01, []), [score > threshold for score in scores]


def steer(gate):
    return vector(1).at(2, when=gate)


def always_on(pair):
    """Below the monitor, and strong enough to trip it if it read steered activations."""
    return ms.SteeringVector(monitor(pair)[0].vectors[0].direction, 0).at(5, "prompt")


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_only_tripped_rows_are_steered(pair, pooling):
    gate, trips = monitor(pair, pooling=pooling)
    ids, mask, rows = reference.batch(pair, TEXTS, "left" if pooling == "last" else "right")
    with torch.no_grad():
        baseline = pair.model(ids, attention_mask=mask)
        with ms.ActivationSteerer(pair.model, steer(gate)) as steerer:
            replies, logits = steerer.generate(TEXTS, 3), pair.model(ids, attention_mask=mask)
    for number, tripped in enumerate(trips):
        assert replies[number] == reference.reply(pair, TEXTS[number], [steer(gate)] * tripped, 3)
        assert logits[number].equal(baseline[number]) != tripped
        last = logits[number, mask[number].nonzero().max()].log_softmax(-1)
        close(last, reference.run(pair, rows[number], [steer(gate)] * tripped, keep=1)[0][0])


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "uncached"])
def test_the_users_generate_keeps_each_prompts_decision(llama, cached):
    bridge = llama.wrapper in models.BRIDGES
    (gate, trips), below = monitor(llama), always_on(llama)
    # TransformerLens 2 never masks padding in generate.
    groups = [range(6)] if models.LENS > 2 else [[trips.index(True)], [trips.index(False)]]
    with wrap(llama.model).mend_cache(), ms.ActivationSteerer(llama.model, [below, steer(gate)]):
        for group in groups:
            ids, mask, rows = reference.batch(llama, [TEXTS[number] for number in group])
            options = {"attention_mask": mask} if bridge else {"padding_side": "left"}
            written = llama.model.generate(
                ids, max_new_tokens=3, do_sample=False, use_past_kv_cache=cached, verbose=False, **options
            )
            for number, row, found in zip(group, rows, written[:, -3:].tolist(), strict=True):
                assert found == reference.greedy(llama, row, [below, *[steer(gate)] * trips[number]], 3)


def test_interleaved_caches_keep_their_own_decisions(llama):
    (gate, trips), wrapper = monitor(llama), wrap(llama.model)
    rows = [reference.encode(llama, TEXTS[trips.index(tripped)])[0] for tripped in (True, False)]
    caches = [wrapper.new_cache(1), wrapper.new_cache(1)]
    with torch.no_grad(), wrapper.mend_cache(), ms.ActivationSteerer(llama.model, steer(gate)):
        for row, cache in zip(rows, caches, strict=True):
            wrapper.forward(torch.tensor([row]), torch.ones(1, len(row), dtype=torch.long), cache)
        for row, cache, steers in zip(rows, caches, [[steer(gate)], []], strict=True):
            found = wrapper.forward(
                torch.tensor([[50]]), torch.ones(1, len(row) + 1, dtype=torch.long), cache
            )
            close(found[0].log_softmax(-1), reference.run(llama, [*row, 50], steers, len(row), keep=1)[0])
        unseen = wrapper.new_cache(1)
        with ms.ActivationSteerer(llama.model, []):
            wrapper.forward(torch.tensor([[40]]), torch.ones(1, 1, dtype=torch.long), unseen)
        with pytest.raises(ms.MechsteerError, match="must see the whole prompt"):
            wrapper.forward(torch.tensor([[50]]), torch.ones(1, 2, dtype=torch.long), unseen)


def test_a_pass_that_stops_below_the_monitor_is_still_gated(llama):
    gate, trips = monitor(llama)
    row = reference.encode(llama, TEXTS[trips.index(True)])[0]
    with torch.no_grad(), ms.ActivationSteerer(llama.model, steer(gate)):
        found = llama.model(torch.tensor([row]), stop_at_layer=2)
    close(found[0], reference.residuals(llama, row, [steer(gate)])[1])


def test_any_all_and_functions_of_the_text(gpt2):
    (first, a), (second, b) = monitor(gpt2), monitor(gpt2, 0, "mean", seed=1)
    c = [text.startswith("How") for text in TEXTS]
    a, b, c = map(torch.tensor, (a, b, c))
    assert not (a | b).equal(a & b)
    gates = [
        (first | second, a | b),
        (first & second, a & b),
        (ms.all_of(first, lambda t: t[:3] == "How"), a & c),
    ]
    plain, steered = ([reference.reply(gpt2, text, [steer(None)] * on, 2) for text in TEXTS] for on in (0, 1))
    assert all(map(str.__ne__, plain, steered))
    for gate, trips in gates:
        replies = ms.ActivationSteerer(gpt2.model, steer(gate)).generate(TEXTS, 2)
        assert replies == [(plain, steered)[tripped][number] for number, tripped in enumerate(trips.tolist())]


def test_a_function_gate_is_given_the_prompts_own_words(tiny):
    seen, pair = [], models.shared()
    with torch.no_grad(), ms.ActivationSteerer(tiny, steer(seen.append)) as steerer:
        steerer.generate(TEXTS[0], 1)
        tiny(torch.tensor([reference.encode(pair, TEXTS[0])[0]]))
        tiny(TEXTS[0], prepend_bos=False)
        tiny(TEXTS[:2])
    assert seen == [TEXTS[0]] * 4 + [TEXTS[1]]


def test_a_chat_monitor_warns_of_raw_text(tiny, recwarn):
    with ms.ActivationSteerer(tiny, steer(monitor(models.shared())[0])):
        tiny(torch.tensor([reference.encode(models.shared(), TEXTS[1])[0]]))
        assert not [warning for warning in recwarn if "chat template" in str(warning.message)]
        with pytest.warns(UserWarning, match="chat template"):
            tiny(TEXTS[1])


def test_scores_of_prompts_and_tokens(llama):
    gate, trips = monitor(llama, pooling="mean")
    with ms.ActivationSteerer(llama.model, always_on(llama)):
        scores, tokens = (
            ms.score_prompts(llama.model, gate, TEXTS),
            ms.score_tokens(llama.model, gate, TEXTS[0]),
        )
    assert scores.trips.tolist() == trips
    assert "".join(tokens.token[tokens.read]) == TEXTS[0]
    assert tokens.score[tokens.read].mean() == pytest.approx(scores.score[0], abs=1e-5)
