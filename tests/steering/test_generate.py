"""The steerer's own generate against one prompt at a time on plain Hugging Face."""

import models
import pytest
import reference
import torch
from reference import TEXTS, close, vector

import mechsteer as ms
from mechsteer.runtime.decoding import Decoding
from mechsteer.runtime.runner import Runner

MODES = ["all", "last", "prompt"]
OPERATORS = ["add", "remove", "set", "cap", "add_keep_norm"]
CASES = {mode: [vector(1).at(1.0, mode)] for mode in MODES} | {
    "several": [vector(0).at(0.5, "prompt"), vector(2).at(-1, "last"), vector(2, 1).at(0.7), vector(3).at(1)]
}


def test_steered_text_equals_the_reference(pair):
    seen = [ms.ActivationSteerer(pair.model, []).generate(TEXTS, 6)]
    assert seen[0] == [reference.reply(pair, text) for text in TEXTS]
    for steers in CASES.values():
        steerer = ms.ActivationSteerer(pair.model, steers)
        replies = steerer.generate(TEXTS, 6)
        assert replies == [reference.reply(pair, text, steers) for text in TEXTS], steers
        assert reference.path_of(steerer._runner) == reference.expected_path(pair)
        assert replies not in seen
        seen.append(replies)


@pytest.mark.parametrize("op", OPERATORS)
def test_every_operator_and_mode_on_centred_and_uncentred_models(gpt2, op):
    aimed, baseline = vector(1, origin=vector(1, seed=5).direction), reference.reply(gpt2, TEXTS[0], n_new=4)
    prompt = ms.Prompt(TEXTS[0], response=" Use keys, and never a password.")
    ids = reference.encode(gpt2, prompt.text + prompt.response)[0]
    n_prompt = len(reference.encode(gpt2, prompt.text)[0])
    for mode in MODES:
        steers = [aimed.at({"remove": 3.0, "cap": -1.0}.get(op, 1.5), mode, op=op)]
        with ms.ActivationSteerer(gpt2.model, steers) as steerer:
            replies = steerer.generate(TEXTS[:2], 4)
            [trace] = ms.ActivationLogger(gpt2.model, layers=1, pooling=("tokens", "response")).record(
                [prompt]
            )
        assert replies == [reference.reply(gpt2, text, steers, 4) for text in TEXTS[:2]]
        assert replies[0] != baseline
        found, expected = trace[aimed.hook]["tokens"], reference.residuals(gpt2, ids, steers, n_prompt)[1]
        close(found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True))


def test_operators_do_what_they_say(tiny):
    aimed = vector(1, origin=vector(1, seed=5).direction)
    unit = aimed.direction / aimed.norm

    def tokens(*steers):
        with ms.ActivationSteerer(tiny, steers):
            return ms.ActivationLogger(tiny, layers=1, pooling="tokens").record(TEXTS[0])[0][aimed.hook][
                "tokens"
            ]

    plain = tokens()
    before, start = plain @ unit, aimed.origin @ unit
    middle = float((before.median() - start) / aimed.norm)
    close(tokens(aimed.at(2)) - plain, (2 * aimed.direction).expand_as(plain))
    close(tokens(aimed.at(1, op="remove")), plain - before[:, None] * unit)
    close(tokens(aimed.at(0, op="set")) @ unit, start.expand_as(before))
    close(tokens(aimed.at(middle, op="cap")) @ unit, before.clamp(max=before.median()))
    close(tokens(aimed.at(2, op="add_keep_norm")).norm(dim=-1), plain.norm(dim=-1))
    close(tokens(aimed.at(1), aimed.at(1, op="remove")) @ unit, 0 * before)
    close(tokens(aimed.at(1, op="remove"), aimed.at(1)) @ unit, 0 * before + aimed.norm)
    close(tokens(aimed.at(1), vector(1, 2).at(1, "last")), tokens(vector(1, 2).at(1, "last"), aimed.at(1)))

    known = vector(1, typical_norm=10.0)
    assert (tokens(known.at(0.3, unit="norm")) - plain).norm(dim=-1).tolist() == pytest.approx(
        [3] * len(plain), abs=1e-4
    )
    measured = (tokens(aimed.at(1, unit="norm")) - plain)[0].norm()
    assert float(measured) == pytest.approx(float(plain.norm(dim=-1).median()), rel=0.2)


def test_strength_zero_is_exactly_the_baseline(pair):
    steers = [vector(1).at(0, mode, op=op) for mode in MODES for op in ("add", "remove", "add_keep_norm")]
    ids = torch.tensor([reference.encode(pair, TEXTS[1])[0]])
    with ms.ActivationSteerer(pair.model, steers) as steerer:
        logits = pair.model(ids)
    assert torch.equal(logits, pair.model(ids))
    assert steerer.generate(TEXTS[:2], 4) == [reference.reply(pair, text, n_new=4) for text in TEXTS[:2]]


def test_a_sample_depends_on_its_seed_and_place_but_not_on_its_batch(llama):
    steerer = ms.ActivationSteerer(llama.model, vector(1).at(1))
    options = {"max_new_tokens": 5, "temperature": 0.05, "top_p": 0.9}
    whole = steerer.generate([*TEXTS, TEXTS[0]], **options, seed=3)
    assert whole[0] != whole[-1]
    assert steerer.generate(TEXTS[:1], **options, seed=3) == whole[:1]
    assert steerer.generate([TEXTS[4], *TEXTS[1:3]], **options, seed=3)[1:] == whole[1:3]
    assert steerer.generate(TEXTS, **options, seed=4) != whole[:-1]
    assert steerer.generate(TEXTS, 5, temperature=1.0, top_p=1e-9) == steerer.generate(TEXTS, 5)


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [(1, 1, [0, 0.2, 0.5, 0.3]), (0.5, 1, [0, 0.04, 0.25, 0.09]), (1, 0.6, [0, 0, 0.5, 0.3])],
)
def test_sampling_follows_the_distribution(temperature, top_p, weights):
    logits, chances = torch.tensor([0, 0.2, 0.5, 0.3]).log().expand(1000, 4), torch.arange(1, 1001) / 1000
    tokens = Decoding(1, temperature, top_p).choose(logits, chances)
    close(tokens.bincount(minlength=4) / 1000, torch.tensor(weights) / sum(weights), atol=2e-3)


def test_rows_stop_at_their_own_times(pair):
    steers, runner = CASES["several"], Runner(pair.model)
    prompts = [reference.encode(pair, text)[0] for text in TEXTS]
    used = [steers if number % 2 else [] for number in range(len(TEXTS))]
    endless = [reference.greedy(pair, ids, own, 6) for ids, own in zip(prompts, used, strict=True)]
    stops = runner.encoder.stop_tokens = [endless[0][0], endless[1][2], endless[2][3]]
    plain = runner.encoder.encode(ms.PromptSet(TEXTS))
    edited = runner.edited(plain, [ms.ActivationSteerer(pair.model, steers)._policy])
    replies = runner.generate([(plain, edited)[n % 2][n] for n in range(len(TEXTS))], Decoding(6))
    ends = [min([6, *(row.index(stop) for stop in stops if stop in row)]) for row in endless]
    assert replies == [tuple(row[:end]) for row, end in zip(endless, ends, strict=True)]
    assert len(set(ends)) > 2


@pytest.mark.skipif(models.LENS == 2, reason="only a bridge has a generation config")
def test_the_generation_config_gives_stop_tokens_and_nothing_else():
    pair = models.build()
    written = reference.greedy(pair, reference.encode(pair, TEXTS[0])[0])
    pair.model.original_model.generation_config.update(
        eos_token_id=[2, written[2]], repetition_penalty=0.01, do_sample=True
    )
    assert ms.ActivationSteerer(pair.model, []).generate(TEXTS[0]) == [models.tokenizer().decode(written[:2])]


def test_no_prompts_give_no_replies(tiny):
    assert ms.ActivationSteerer(tiny, vector(1).at(1)).generate([]) == []
