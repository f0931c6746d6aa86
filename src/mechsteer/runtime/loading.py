"""Loading a model by name."""

from __future__ import annotations

import os
from typing import Any

import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError
from torch import Tensor

from mechsteer.errors import ModelError, require_choice
from mechsteer.runtime.wrappers import wrap
from mechsteer.storage import PathLike

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name: PathLike, *, dtype: torch.dtype | str | None = None, device: torch.device | str | None = None
) -> Any:
    """A plain TransformerLens model, with unprocessed weights, from a hub name or a folder.

    `dtype` defaults to float32 on a CPU and to the checkpoint's own on a GPU. `device` defaults to this
    process's GPU if there is one; "auto" spreads the model over all of them.
    """
    import transformer_lens
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = os.fspath(name)
    if isinstance(dtype, str):
        require_choice("dtype", dtype, DTYPES)
        dtype = DTYPES[dtype]
    device = str(
        device or (f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    )
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise ModelError(f"The device {device} was asked for, but torch finds no GPU. Use device='cpu'.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        # Loading the text model ourselves keeps TransformerLens from its multimodal route,
        # which runs `pip install torchvision` unasked.
        inner = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype or (torch.float32 if device == "cpu" else "auto"), device_map=device
        ).eval()
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"Cannot load the model {name!r}. Check the name or folder, the network, and for a gated model "
            f"your Hugging Face login. The loader said: {_first_line(error)}"
        ) from error
    if hasattr(inner.config, "vision_config"):
        raise ModelError(
            f"{name} needs its vision tower, for which TransformerLens may install packages unasked. "
            "Use a text-only checkpoint, or boot it yourself and pass the model."
        )
    tokens = torch.arange(11, 19, device=inner.device)[None] * 37 % inner.config.vocab_size
    with torch.no_grad():
        expected = inner(tokens).logits
    try:
        from transformer_lens.model_bridge import TransformerBridge
    except ImportError:  # 2.x
        model = _hooked_transformer(transformer_lens, name, inner, tokenizer)
    else:
        try:
            model = TransformerBridge.boot_transformers(name, hf_model=inner, tokenizer=tokenizer)
        except ValueError as error:
            raise ModelError(f"TransformerLens cannot wrap {name!r}: {error}") from error
    wrap(model.eval()).mend_cache()  # never closed, so that this model's own generate is right too
    _require_same_logits(name, model, tokens, expected)
    return model


@torch.no_grad()
def _require_same_logits(
    name: str, model: Any, tokens: Int[Tensor, "1 position"], expected: Float[Tensor, "1 position vocab"]
) -> None:
    """TransformerLens converts some models wrongly, and they still write plausible text."""
    fix = "Use TransformerLens 4, with the transformers version that it requires."
    try:
        found = model(tokens)
    except (AttributeError, TypeError) as error:
        raise ModelError(f"This TransformerLens cannot run {name!r}: {_first_line(error)}. {fix}") from error
    if (error_size := logit_error(found, expected)) > (0.01 if wrap(model).dtype == torch.float32 else 0.25):
        raise ModelError(f"This TransformerLens gets the logits of {name!r} wrong by {error_size:.0%}. {fix}")


def logit_error(found: Float[Tensor, "*any vocab"], expected: Float[Tensor, "*any vocab"]) -> float:
    """The largest relative error of a position's logits, leaving out their mean, which changes nothing."""
    found, expected = (logits.float().cpu() for logits in (found, expected))
    return float(((found - expected).std(-1) / expected.std(-1)).max())


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _hooked_transformer(lens: Any, name: str, inner: Any, tokenizer: Any) -> Any:
    from transformer_lens.pretrained.weight_conversions import convert_llama_weights

    config = inner.config
    if config.model_type != "llama" or getattr(config, "rope_scaling", None):
        try:
            return lens.HookedTransformer.from_pretrained_no_processing(
                name.removeprefix("openai-community/"),
                hf_model=inner,
                dtype=inner.dtype,
                device=str(inner.device),
            )
        except ValueError as error:
            raise ModelError(
                f"TransformerLens 2 does not know {name!r}. Upgrade it, or pass your own model."
            ) from error
    # TransformerLens 2 knows few Llamas by name, and gives the others a wrong rotary base.
    d_head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    grouped = config.num_key_value_heads != config.num_attention_heads
    cfg = lens.HookedTransformerConfig(
        model_name=name,
        n_layers=config.num_hidden_layers,
        d_model=config.hidden_size,
        d_head=d_head,
        n_heads=config.num_attention_heads,
        n_key_value_heads=config.num_key_value_heads if grouped else None,
        d_mlp=config.intermediate_size,
        d_vocab=config.vocab_size,
        n_ctx=min(config.max_position_embeddings, 2048),  # every layer holds a mask of this size squared
        eps=config.rms_norm_eps,
        act_fn=config.hidden_act,
        gated_mlp=True,
        normalization_type="RMS",
        final_rms=True,
        positional_embedding_type="rotary",
        rotary_dim=d_head,
        rotary_base=int(config.rope_theta),
        original_architecture="LlamaForCausalLM",
        init_weights=False,
        dtype=inner.dtype,
        device=str(inner.device),
    )
    model = lens.HookedTransformer(cfg, tokenizer=tokenizer)
    model.load_state_dict(convert_llama_weights(inner, cfg), strict=False)
    return model.to(inner.dtype, print_details=False)
