"""Each mistake gets a message that names its cause."""

from dataclasses import replace

import models
import pytest
import reference
import torch
from reference import TEXTS, vector

import mechsteer as ms


def record(model, prompts=TEXTS[1], **options):
    return ms.ActivationLogger(model, **options).record(prompts)


def generate(model, prompts=TEXTS[1], steers=(), **options):
    return ms.ActivationSteerer(model, steers).generate(prompts, **options)


MISTAKES = {
    r"nearest are: blocks\.1\.hook_resid_post": lambda m: record(m, hooks="blocks.1.hook_resid_pots"),
    "Layer 4 is out of range.*0 to 3": lambda m: record(m, layers=[4]),
    "Layer -1 is out of range": lambda m: record(m, layers=[-1]),
    "Layer 9 is out of range": lambda m: ms.ActivationSteerer(m, vector(9).at(1)),
    "Unknown pooling": lambda m: record(m, pooling="max"),
    "Row 0.*no response": lambda m: record(m, pooling="response"),
    "empty": lambda m: generate(m, ["Hi", " "]),
    "Row 1.*too long.*context is 512": lambda m: record(m, ["Hi", "word " * 600]),
    "Row 0.*characters": lambda m: record(m, "a" * 10**6),
    "needs 500 more for the reply": lambda m: generate(m, max_new_tokens=500),
    "max_new_tokens=0": lambda m: generate(m, max_new_tokens=0),
    r"max_new_tokens=2\.5": lambda m: generate(m, max_new_tokens=2.5),
    "temperature=-1": lambda m: generate(m, temperature=-1),
    "zero vector": lambda m: ms.SteeringVector.from_tensor(torch.zeros(32), layer=1),
    "its width is 16": lambda m: ms.ActivationSteerer(m, vector(1, width=16).at(1)),
    "needs a strength": lambda m: ms.ActivationSteerer(m, [vector(1)]),
    "Expected steers": lambda m: ms.ActivationSteerer(m, "refusal"),
    "logits are NaN": lambda m: generate(m, steers=vector(1).at(1e39)),
    "Expected a HookedTransformer": lambda m: record(torch.nn.Linear(1, 1)),
    "needs a chat template": lambda m: record(models.shared("gpt2").model, chat=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(tiny, message):
    with pytest.raises(ms.MechsteerError, match=message):
        MISTAKES[message](tiny)


def test_nan_activations_are_refused_and_leave_no_folder(tiny, tmp_path):
    gate = ms.Monitor((vector(2, origin=torch.zeros(32), details={"pooling": "last"}),), 0.5, 0.01, 0.01, [])
    with tiny.hooks([("blocks.1.hook_resid_post", lambda x, hook: x * torch.nan)]):
        with pytest.raises(ms.MechsteerError, match=r"blocks\.1\.hook_resid_post are NaN"):
            ms.ActivationLogger(tiny).record(TEXTS, to=tmp_path / "traces")
        with pytest.raises(ms.MechsteerError, match="monitor read NaN"):
            generate(tiny, steers=vector(0).at(1, when=gate))
    assert not (tmp_path / "traces").exists()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_vector_fits_its_model_on_every_wrapper_and_no_other_model(architecture):
    pairs = [models.shared(architecture, wrapper) for wrapper in models.WRAPPERS]
    other = models.build(architecture, seed=1)
    for source in pairs:
        provenance = record(source.model).provenance
        assert provenance.centred == source.centred
        aimed = replace(vector(1), provenance=provenance)
        for pair in pairs:
            ms.ActivationSteerer(pair.model, aimed.at(1))
        with pytest.raises(ms.MechsteerError, match=r"made on another model.*transfer=True"):
            ms.ActivationSteerer(other.model, aimed.at(1))
    steers = [aimed.at(1, transfer=True)]
    assert generate(other.model, steers=steers, max_new_tokens=3) == [
        reference.reply(other, TEXTS[1], steers, 3)
    ]


def test_prompts_are_encoded_as_the_vectors_own_were(tiny):
    raw, chat = (replace(vector(1), provenance=record(tiny, chat=chat).provenance) for chat in (False, True))
    expected = reference.reply(models.shared(), TEXTS[1], [raw.at(0.2)], 4, chat=False)
    assert generate(tiny, steers=raw.at(0.2), max_new_tokens=4) == [expected]
    with pytest.raises(ms.MechsteerError, match="Pass chat="):
        ms.ActivationSteerer(tiny, [raw.at(1), chat.at(1)])
