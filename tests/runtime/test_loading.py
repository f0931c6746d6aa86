"""load_model, on folders and on real models."""

import subprocess

import models
import pytest
import reference
import torch
import transformers
from reference import TEXTS, close, vector

import mechsteer as ms


def saved(model, folder):
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def no_installs(monkeypatch):
    """Starting any program fails the test, and pytest's failure passes through `except Exception`."""
    monkeypatch.setattr(
        subprocess.Popen, "__init__", lambda _, command, *a, **k: pytest.fail(f"ran {command}")
    )


def real(name, architecture, model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return models.Pair(model, plain, architecture, models.DEFAULT_WRAPPER)


def require_right(pair, layer):
    """Real residuals reach tens of thousands, so 1e-4 is relative to each token's largest value."""
    texts, width = TEXTS[1:3], pair.model.cfg.d_model
    logger = ms.ActivationLogger(pair.model, pooling="tokens", chat=False)
    for text, trace in zip(texts, logger.record(texts), strict=True):
        expected = torch.stack(reference.residuals(pair, reference.encode(pair, text, False)[0]))
        scale = expected.abs().amax(-1, keepdim=True)
        close(torch.stack([trace[hook]["tokens"] for hook in logger.hooks]) / scale, expected / scale)
    steers = [
        vector(layer, width=width).at(1, "prompt"),
        vector(layer, 1, width).at(-3, "last"),
        vector(layer + 1, width=width).at(2),
    ]
    steerer = ms.ActivationSteerer(pair.model, steers)
    replies = steerer.generate(texts, 4)
    assert replies == [reference.reply(pair, text, steers, 4) for text in texts]
    assert replies != ms.ActivationSteerer(pair.model, []).generate(texts, 4)
    assert reference.path_of(steerer._runner) == reference.expected_path(pair)


def test_real_smollm2(smol):
    require_right(real(models.SMOL, "llama", smol), 15)


def test_real_gpt2():
    model = ms.load_model(models.GPT2, device="cpu")
    pair = real(models.GPT2, "gpt2", model)
    require_right(pair, 6)
    row = reference.encode(pair, "The capital of France is")[0]
    written = model.generate(torch.tensor([row]), max_new_tokens=4, do_sample=False, verbose=False)
    assert written[0, len(row) :].tolist() == reference.greedy(pair, row, n_new=4)
    if models.LENS > 2:
        model.enable_compatibility_mode(disable_warnings=True)
        require_right(pair._replace(wrapper="compatible"), 6)


def test_a_folder_loads_with_a_cache_that_works(tmp_path):
    plain, steers = models.hugging_face(), [vector(1).at(1, "last")]
    pair = models.Pair(
        ms.load_model(saved(plain, tmp_path), device="cpu"), plain, "llama", models.DEFAULT_WRAPPER
    )
    row = reference.encode(pair, TEXTS[0])[0]
    with ms.ActivationSteerer(pair.model, steers):
        written = pair.model.generate(torch.tensor([row]), max_new_tokens=6, do_sample=False, verbose=False)
    assert written[0, len(row) :].tolist() == reference.greedy(pair, row, steers)
    half = ms.load_model(tmp_path, dtype="bfloat16", device="cpu")
    assert ms.ActivationLogger(half).record("Hi").activations(0).dtype == torch.bfloat16


def test_a_model_that_is_converted_wrongly_is_refused(tmp_path):
    """TransformerLens 2 drops a Llama's attention biases."""
    folder = saved(models.hugging_face(attention_bias=True), tmp_path)
    if models.LENS > 2:
        ms.load_model(folder, device="cpu")
    else:
        with pytest.raises(ms.MechsteerError, match=r"gets the logits of .* wrong"):
            ms.load_model(folder, device="cpu")


VISION = {"hidden_size": 16, "intermediate_size": 16}


def test_a_model_with_a_vision_tower_is_refused_and_installs_nothing(tmp_path, no_installs):
    vision = {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = models.hugging_face("gemma3").config.to_dict()
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    with pytest.raises(ms.MechsteerError, match="vision tower"):
        ms.load_model(saved(transformers.Gemma3ForConditionalGeneration(config), tmp_path), device="cpu")


@pytest.mark.skipif(models.LENS == 2, reason="transformers 4 has no Qwen3.5")
def test_multimodal_qwen_loads_as_text_and_installs_nothing(tmp_path, no_installs):
    vision = {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": models.D_MODEL}
    text = models.hugging_face("qwen3.5").config.to_dict()
    whole = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    ).eval()
    if not models.loads("qwen3.5", "bridge"):
        with pytest.raises(ms.MechsteerError, match="cannot run"):
            ms.load_model(saved(whole, tmp_path), device="cpu")
        return
    ids = torch.arange(100, 110)[None]
    close(ms.load_model(saved(whole, tmp_path), device="cpu")(ids), whole(ids).logits)


def test_what_cannot_be_loaded_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.utils.hub._is_offline_mode", True, raising=False)
    weights = saved(models.hugging_face(), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    for name in ("nobody/no-such-model", tmp_path, weights.parent):
        with pytest.raises(ms.MechsteerError, match="Cannot load the model"):
            ms.load_model(name, device="cpu")
    with pytest.raises(ms.MechsteerError, match="Unknown dtype"):
        ms.load_model(tmp_path, dtype="int8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ms.MechsteerError, match="finds no GPU"):
        ms.load_model(tmp_path, device="cuda")
