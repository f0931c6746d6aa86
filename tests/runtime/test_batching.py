"""Properties of batching and the prefix tree, and running out of memory."""

import models
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import TEXTS, close, vector

import mechsteer as ms
from mechsteer.runtime import packed, padded
from mechsteer.runtime.batching import in_batches
from mechsteer.runtime.decoding import Decoding
from mechsteer.runtime.rows import Row
from mechsteer.runtime.runner import Runner
from mechsteer.runtime.tree import PrefixTree


def seeded(n):
    return settings(max_examples=n, derandomize=True, deadline=None, database=None)


# Runs of few tokens make long sequences that share beginnings, repeat, and hold one another.
sequences = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 7, 33])), min_size=1, max_size=4
).map(lambda runs: tuple(token + step % 3 for token, length in runs for step in range(length)))


@seeded(200)
@given(st.lists(st.integers(1, 20), max_size=30), st.integers(1, 100), st.integers(20, 100))
def test_every_item_runs_once_in_order_within_budget_and_memory(costs, budget, memory):
    done = []

    def run(batch):
        spent = sum(costs[item] for item in batch)
        assert spent <= budget or len(batch) == 1
        if spent > memory:
            raise torch.OutOfMemoryError
        done.extend(batch)

    in_batches(range(len(costs)), lambda _, item: costs[item], budget, run)
    assert done == list(range(len(costs)))


@seeded(60)
@given(st.lists(sequences, min_size=1, max_size=8), st.sampled_from([None, 1, 5, 40]))
def test_attention_over_the_tree_equals_attention_over_each_row(keys, window):
    keys = sorted(keys)
    tree = PrefixTree(keys, torch.device("cpu"))
    prefixes = {key[: end + 1] for key in keys for end in range(len(key))}
    assert len({node for path in tree.paths for node in path}) == len(prefixes)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(len(tree.tokens), n, 4, generator=generator) for n in (4, 2, 2))
    mixed = tree.attend(query, key, value, 0.7, window)
    for ids, path in zip(keys, tree.paths, strict=True):
        assert (tuple(tree.tokens[path]), list(tree.positions[path])) == (ids, list(range(len(ids))))
        behind = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
        scores = 0.7 * torch.einsum("qhd,khd->hqk", query[path], key[path].repeat_interleave(2, 1))
        pattern = scores.masked_fill((behind < 0) | (behind >= (window or 999)), -torch.inf).softmax(-1)
        close(mixed[path], torch.einsum("hqk,khd->qhd", pattern, value[path].repeat_interleave(2, 1)), 1e-5)


STEERS = [[], [vector(1).at(1, "last")], [vector(1).at(1, "prompt"), vector(3).at(1)], [vector(2).at(-1)]]
KINDS = [kind for kind in models.KINDS if kind[1] in ("bridge", "hooked") and kind[0] != "gpt2"]


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
@seeded(10)
@given(
    st.sampled_from([0, 70]),
    st.lists(
        st.tuples(sequences, st.sets(st.integers(0, 3), min_size=1, max_size=3)), min_size=1, max_size=3
    ),
    st.sampled_from([16, 2048]),
)
def test_any_batch_equals_its_rows_alone(kind, n_shared, chosen, budget):
    pair = models.shared(*kind)
    runner, hook = Runner(pair.model), "blocks.3.hook_resid_post"
    policies = [ms.ActivationSteerer(pair.model, steers)._policy for steers in STEERS]
    cases = [((*range(100, 100 + n_shared), *tail), n) for tail, numbers in chosen for n in sorted(numbers)]
    rows = [runner.edited([Row(ids, len(ids), (1, len(ids)))], [policies[n]])[0] for ids, n in cases]
    runner.encoder.stop_tokens = [2]
    with pytest.MonkeyPatch.context() as patch, runner.job():
        for module in (packed, padded):
            patch.setattr(module, "token_budget", lambda device: budget)
        tokens = runner.read(rows, [hook], ["tokens"])[hook, "tokens"]
        replies = runner.generate(rows, Decoding(2))
        scores = runner.log_likelihoods(
            [row.with_reply(reply) for row, reply in zip(rows, replies, strict=True)]
        )
    for (ids, n), found, reply, score in zip(cases, tokens, replies, scores, strict=True):
        log_probs, layers = reference.run(pair, [*ids, *reply], STEERS[n], len(ids), keep=3)
        close(found, layers[3][: len(ids)], 3e-4)
        assert list(reply) == log_probs[:2].argmax(-1).tolist()
        close(torch.from_numpy(score), log_probs[:2].amax(-1))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_batches_halve_when_memory_runs_out(architecture, monkeypatch):
    pair, steers, refused = models.shared(architecture), STEERS[1], []
    steerer = ms.ActivationSteerer(pair.model, steers)
    steerer.generate("Choose the path before memory is short.", 1)
    new_empty, forward, room = torch.Tensor.new_empty, padded.PaddedBackend.forward, 2

    def require_room(n_rows):
        if n_rows > room:
            refused.append(n_rows)
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    def allocate(tensor, *size, **options):  # the fast path's cache is made whole, whatever part is running
        require_room(size[0] if len(size) == 4 else 0)
        return new_empty(tensor, *size, **options)

    def run(backend, grids, *args, **options):
        require_room(len(grids[0]))
        return forward(backend, grids, *args, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", allocate)
    monkeypatch.setattr(padded.PaddedBackend, "forward", run)
    assert steerer.generate(TEXTS, 3) == [reference.reply(pair, text, steers, 3) for text in TEXTS]
    assert refused
    room = 0
    with pytest.raises(ms.MechsteerError, match="Out of memory on a single prompt"):
        steerer.generate(TEXTS, 3)


def test_other_errors_are_not_taken_for_lack_of_memory():
    with pytest.raises(RuntimeError, match="must match"):
        in_batches([0, 1], lambda *_: 1, 2, lambda _: torch.ones(2) + torch.ones(3))
