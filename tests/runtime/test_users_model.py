"""The user's model may carry hooks, an SAE or edits, and is left as it was found."""

import contextlib
import copy
import gc
import weakref

import models
import pytest
import reference
import torch
from reference import TEXTS, close, vector
from torch import nn

import mechsteer as ms
from mechsteer.runtime.hooks import user_hooks
from mechsteer.runtime.wrappers import wrap

HOOK = "blocks.1.hook_resid_post"


def last(model, texts=TEXTS[:3], layer=3):
    return ms.ActivationLogger(model, layers=layer).record(texts).activations(layer)


def expected_last(pair, steers=(), texts=TEXTS[:3], layer=3):
    rows = [reference.encode(pair, text)[0] for text in texts]
    return torch.stack([reference.residuals(pair, row, steers)[layer][-1] for row in rows])


def state(model):
    modules, words = wrap(model).modules(), model.tokenizer
    return [
        [(id(m), m.training, [*m._forward_hooks], [*m._forward_pre_hooks]) for m in modules],
        [sorted({"generate", "generate_stream", "forward"} & vars(m).keys()) for m in modules],
        [(id(w), w.requires_grad, w.grad, w._version) for m in modules for w in m.parameters(recurse=False)],
        [words.padding_side, words.pad_token, words.chat_template, len(words), words("Hi")["input_ids"]],
        [torch.get_rng_state().tolist(), torch.is_grad_enabled()],
    ]


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
@pytest.mark.parametrize("wrapper", models.WRAPPERS[::2])
def test_everything_is_left_as_found_and_dropout_is_off(wrapper, error):
    pair, steers = models.build("gpt2", wrapper), [vector(1).at(1, "last", when=lambda text: True)]
    model = pair.model
    model("The first pass makes some bridges add hooks of their own.")
    for module in wrap(model).modules():
        module.training = module is not model.blocks[0]
    with contextlib.ExitStack() as stack:
        if error:

            def interrupt(*_):
                raise error

            model.run_with_hooks("Hi", fwd_hooks=[(HOOK, lambda x, hook: x)], reset_hooks_end=False)
            stack.enter_context(
                wrap(model).point("blocks.2.hook_resid_post").register_forward_hook(interrupt)
            )
        before = state(model)
        steerer = ms.ActivationSteerer(model, steers)
        jobs = [
            lambda: close(last(model), expected_last(pair, steers)),
            lambda: steerer.generate(TEXTS, 2, temperature=1.0),
        ]
        for job in jobs:
            with pytest.raises(error) if error else contextlib.nullcontext(), steerer:
                job()
            assert state(model) == before
    with pytest.raises(ZeroDivisionError), steerer:
        _ = 1 / 0
    close(last(model), expected_last(pair))


def test_a_model_can_be_freed_after_use():
    model = models.build().model
    with ms.ActivationSteerer(model, vector(1).at(1)) as steerer:
        steerer.generate(TEXTS[1], 2)
        model("Hi")
    alive = weakref.ref(model)
    del model, steerer
    gc.collect()
    assert alive() is None


def test_the_users_hooks_count_positions_as_in_a_single_prompt(pair):
    aimed, steer = vector(1), vector(2).at(1, "prompt")

    def at_the_end(residual, hook):
        return torch.cat([residual[:, :-1], residual[:, -1:] + aimed.direction], dim=1)

    steerer = ms.ActivationSteerer(pair.model, steer)
    with pair.model.hooks([(HOOK, at_the_end)]):
        found, replies = last(pair.model), steerer.generate(TEXTS[:3], 3)
    assert reference.path_of(steerer._runner) == "unpadded batches"
    close(found - pair.centred * aimed.direction.mean(), expected_last(pair, [aimed.at(1, "last")]))
    assert replies == [reference.reply(pair, text, [aimed.at(1, "last"), steer], 3) for text in TEXTS[:3]]


def test_a_hook_that_edits_in_place_does_not_change_what_was_read_before_it(llama):
    with llama.model.hooks([("blocks.2.hook_resid_pre", lambda x, hook: x.zero_())]):
        found = ms.ActivationLogger(llama.model, layers=[1, 3]).record(TEXTS[:3]).activations(1)
    close(found, expected_last(llama, layer=1))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("wrapper", models.WRAPPERS[::2])
def test_weights_edited_between_calls_are_used(architecture, wrapper):
    pair = models.build(architecture, wrapper)
    steerer, block = ms.ActivationSteerer(pair.model, []), pair.model.blocks[1]
    for weight in (block.mlp.W_out, block.attn.W_O, block.attn.W_Q):
        before = last(pair.model, TEXTS[:1])
        steerer.generate(TEXTS[0], 4)
        weight.data.mul_(-2)
        ids = torch.tensor([reference.encode(pair, TEXTS[0])[0]])
        logits, cache = pair.model.run_with_cache(ids)
        assert (last(pair.model, TEXTS[:1]) - before).abs().max() > 0.1
        close(last(pair.model, TEXTS[:1]), cache["blocks.3.hook_resid_post"][:, -1])
        assert steerer.generate(TEXTS[0], 1) == [pair.model.tokenizer.decode(logits[0, -1].argmax())]


def test_a_hook_that_never_fires_is_an_error(llama):
    with pytest.raises(ms.MechsteerError, match=r"hook_result exists but never fired"):
        ms.ActivationLogger(llama.model, hooks="blocks.1.attn.hook_result").record(TEXTS[1])
    silent = user_hooks(wrap(llama.model).point, [("blocks.1.attn.hook_result", lambda x, hook: x)])
    with pytest.raises(ms.MechsteerError, match="never fired"), silent:
        llama.model("Hi")


def test_a_steered_point_that_the_model_skips_is_an_error(monkeypatch):
    model, dead = models.shared("gemma2").model, nn.Identity()
    monkeypatch.setattr(type(wrap(model)), "point", lambda self, name: dead)
    with ms.ActivationSteerer(model, vector(1).at(1)) as steerer:
        for call in (lambda: model("Hi"), lambda: steerer.generate("Hi", 1)):
            with pytest.raises(ms.MechsteerError, match="never fired"):
                call()


class StandInSAE(nn.Module):
    """Halves the residual, and has the hook point on its output that a SAELens SAE has."""

    def __init__(self):
        from transformer_lens.hook_points import HookPoint

        super().__init__()
        self.hook_sae_output = HookPoint()

    def forward(self, residual):
        return self.hook_sae_output(residual / 2)


def attach_sae(pair):
    """As SAELens does it: the hook point is replaced, and on a bridge the dead one stays listed."""
    sae, model = StandInSAE(), pair.model
    if pair.wrapper in models.BRIDGES:
        model.blocks[1].hook_out = sae
        model._hook_registry[f"{HOOK}.hook_sae_output"] = sae.hook_sae_output
    else:
        model.blocks[1].hook_resid_post = sae
        model.setup()

    def halve(_block, _inputs, output):
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    reference.blocks(pair.reference)[1].register_forward_hook(halve)


@pytest.mark.parametrize("wrapper", models.WRAPPERS)
def test_steering_and_recording_with_an_sae_attached_later(wrapper):
    pair, steers = models.build("llama", wrapper), [vector(1).at(1, "last")]
    row = reference.encode(pair, TEXTS[0])[0]
    with ms.ActivationSteerer(pair.model, steers) as steerer:
        before = steerer.generate(TEXTS[:3], 3)
        attach_sae(pair)
        close(pair.model(torch.tensor([row]))[0].log_softmax(-1), reference.run(pair, row, steers)[0])
        close(last(pair.model, layer=1), expected_last(pair, steers, layer=1))
        replies = steerer.generate(TEXTS[:3], 3)
    assert before != replies == [reference.reply(pair, text, steers, 3) for text in TEXTS[:3]]


@pytest.mark.parametrize("wrapper", models.WRAPPERS[::2])
def test_the_forward_of_a_subclass_is_not_skipped(wrapper):
    """SAELens tells its SAEs there which tokens to leave alone."""
    pair, steers = models.build("llama", wrapper), [vector(1).at(1)]

    class Subclass(type(pair.model)):
        def forward(self, *args, **kwargs):
            with wrap(self).point(HOOK).register_forward_hook(lambda _, x, y: y + vector(1).direction):
                return super().forward(*args, **kwargs)

    pair.model.__class__ = Subclass
    close(last(pair.model), expected_last(pair, steers))
    replies = ms.ActivationSteerer(pair.model, []).generate(TEXTS[:3], 3)
    assert replies == [reference.reply(pair, text, steers, 3) for text in TEXTS[:3]]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("wrapper", models.WRAPPERS[::2])
def test_bfloat16_stays_bfloat16_and_near_float32(architecture, wrapper):
    pair = models.build(architecture, wrapper, dtype=torch.bfloat16)
    steers = [vector(1).at(1, "last"), vector(2).at(1, op="set"), vector(2, 1).at(1, op="add_keep_norm")]
    with ms.ActivationSteerer(pair.model, steers) as steerer:
        traces = ms.ActivationLogger(pair.model).record(TEXTS[:3])
        assert pair.model.run_with_cache("Hi")[1][HOOK].dtype == torch.bfloat16
        assert all(steerer.generate(TEXTS[:3], 3))
    found, expected = traces.activations(3), expected_last(pair, steers)
    assert (found.dtype, traces.provenance.dtype) == (torch.bfloat16, "bfloat16")
    assert (found - expected).norm() < 0.05 * expected.norm() < (found - expected_last(pair)).norm() / 5


def test_a_model_cast_after_the_steerer_was_made():
    pair = models.build()
    steerer = ms.ActivationSteerer(pair.model, vector(1).at(1))
    steerer.generate(TEXTS[0], 2)
    pair.model.to(torch.bfloat16)
    assert steerer.generate(TEXTS[0], 2) == ms.ActivationSteerer(pair.model, vector(1).at(1)).generate(
        TEXTS[0], 2
    )


@pytest.mark.skipif(models.LENS < 4, reason="earlier versions refuse a device map with a disk")
@pytest.mark.parametrize("on_disk", ["model.layers.1", "model.embed_tokens"])
def test_a_model_partly_on_disk(tmp_path, on_disk):
    from accelerate import dispatch_model

    plain, steers = models.hugging_face(), [vector(1).at(1, "last"), vector(2).at(1, op="remove")]
    parts = ["embed_tokens", "norm", "rotary_emb", *(f"layers.{layer}" for layer in range(4))]
    places = dict.fromkeys(["lm_head", *(f"model.{part}" for part in parts)], "cpu") | {on_disk: "disk"}
    inner = dispatch_model(copy.deepcopy(plain), places, offload_dir=tmp_path / "offload")
    pair = models.Pair(models.wrapped(inner, "bridge", models.tokenizer()), plain, "llama", "bridge")
    assert any(weight.is_meta for weight in inner.parameters())
    with ms.ActivationSteerer(pair.model, steers) as steerer:
        close(last(pair.model), expected_last(pair, steers))
        assert steerer.generate(TEXTS[:3], 3) == [
            reference.reply(pair, text, steers, 3) for text in TEXTS[:3]
        ]
    assert steerer._runner.path == "padded batches: it is spread over devices"
