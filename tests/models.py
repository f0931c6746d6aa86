"""Models for tests, each beside a plain Hugging Face copy that TransformerLens never touched."""

import copy
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
LENS = int(version("transformer-lens").split(".")[0])
TRANSFORMERS = tuple(map(int, version("transformers").split(".")[:2]))
# "processed" is a HookedTransformer with folded and centred weights, as from_pretrained gives it.
WRAPPERS = {2: ["hooked", "processed"], 3: ["bridge", "compatible", "hooked", "processed"]}.get(
    LENS, ["bridge", "compatible"]
)
DEFAULT_WRAPPER = WRAPPERS[0]
BRIDGES = ("bridge", "compatible")
BRIDGE_IGNORES_CACHE = LENS == 3 and TRANSFORMERS >= (5, 24)
N_LAYERS, D_MODEL, N_CTX, WINDOW = 4, 32, 512, 6


class Pair(NamedTuple):
    model: Any
    reference: Any
    architecture: str
    wrapper: str

    @property
    def centred(self):
        return self.architecture == "gpt2" and self.wrapper in ("compatible", "processed")


def loads(architecture, wrapper):
    if architecture == "qwen3.5":
        return wrapper in BRIDGES and not BRIDGE_IGNORES_CACHE
    return wrapper in BRIDGES or architecture != "gemma3"


ARCHITECTURES = ["llama", "gpt2", "gemma2", "gemma3", "qwen3.5"]
KINDS = [(name, wrapper) for name in ARCHITECTURES for wrapper in WRAPPERS if loads(name, wrapper)]


@cache
def tokenizer(architecture="llama"):
    """GPT-2's has no chat template and one token for pad, BOS and EOS. The others use SmolLM2's."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(GPT2 if architecture == "gpt2" else SMOL)


def hugging_face(architecture="llama", seed=0, **overrides):
    """Weights are large enough that attention and position matter, and no norm or bias is trivial."""
    import transformers as hf

    words = tokenizer(architecture)
    common = {
        "vocab_size": len(words),
        "bos_token_id": words.bos_token_id,
        "eos_token_id": words.eos_token_id,
        "num_hidden_layers": N_LAYERS,
        "hidden_size": D_MODEL,
        "num_attention_heads": 4,
        "max_position_embeddings": N_CTX,
        "initializer_range": 0.15,
    }
    modern = {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 8, "tie_word_embeddings": False}
    gemma = {
        **modern,
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    hybrid = {
        **modern,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
        **{f"linear_num_{part}_heads": 4 for part in ("key", "value")},
    }
    name, options = {
        "llama": ("LlamaConfig", {**modern, "rope_theta": 100_000}),
        "gpt2": ("GPT2Config", {}),
        "gemma2": ("Gemma2Config", gemma),
        "gemma3": ("Gemma3TextConfig", gemma),
        "qwen3.5": ("Qwen3_5TextConfig", hybrid),
    }[architecture]
    config = getattr(hf, name)(**common | options | overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    config.architectures = [type(model).__name__]
    return model.eval()


def wrapped(inner, wrapper, words):
    """Booting a bridge rewrites `inner` in place."""
    if wrapper not in BRIDGES:
        return _hooked(inner, words, process=wrapper == "processed")
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers("tiny", hf_model=inner, tokenizer=words)
    if wrapper == "compatible":
        model.enable_compatibility_mode(disable_warnings=True)
    return model.eval()


def build(architecture="llama", wrapper=DEFAULT_WRAPPER, *, seed=0, dtype=torch.float32, **overrides):
    """A new tiny model, for a test that changes it. The reference stays in float32."""
    reference = hugging_face(architecture, seed, **overrides)
    inner = copy.deepcopy(reference)
    if dtype != torch.float32:
        inner.to(dtype)
    return Pair(wrapped(inner, wrapper, tokenizer(architecture)), reference, architecture, wrapper)


@cache
def _shared(architecture, wrapper):
    return build(architecture, wrapper)


def shared(architecture="llama", wrapper=DEFAULT_WRAPPER):
    """A tiny model that all tests share, so leave it as it was."""
    return _shared(architecture, wrapper)


def _hooked(inner, words, process):
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions

    config = inner.config
    if config.model_type == "gpt2":
        convert = weight_conversions.convert_gpt2_weights
        options = {"act_fn": "gelu_new", "normalization_type": "LN", "eps": config.layer_norm_epsilon}
    else:
        convert = weight_conversions.convert_llama_weights
        options = {
            "n_key_value_heads": config.num_key_value_heads,
            "d_mlp": config.intermediate_size,
            "eps": config.rms_norm_eps,
            "act_fn": "silu",
            "gated_mlp": True,
            "normalization_type": "RMS",
            "final_rms": True,
            "positional_embedding_type": "rotary",
            "rotary_base": int((getattr(config, "rope_parameters", None) or vars(config))["rope_theta"]),
        }
    if config.model_type == "gemma2":
        convert = weight_conversions.convert_gemma_weights
        options |= {
            "act_fn": "gelu_pytorch_tanh",
            "use_local_attn": True,
            "window_size": WINDOW,
            "attn_types": ["local", "global"] * 2,
            "attn_scores_soft_cap": config.attn_logit_softcapping,
            "output_logits_soft_cap": config.final_logit_softcapping,
            "use_normalization_before_and_after": True,
        }
    cfg = HookedTransformerConfig(
        n_layers=config.num_hidden_layers,
        d_model=config.hidden_size,
        d_head=config.hidden_size // config.num_attention_heads,
        n_heads=config.num_attention_heads,
        d_vocab=config.vocab_size,
        n_ctx=N_CTX,
        original_architecture=type(inner).__name__,
        init_weights=False,
        dtype=inner.dtype,
        device="cpu",
        **options,
    )
    weights = convert(inner, cfg)
    centre = process and config.model_type == "gpt2"
    if process:
        cfg.normalization_type += "Pre"
    model = HookedTransformer(cfg, tokenizer=words)
    model.load_and_process_state_dict(
        weights,
        fold_ln=process,
        center_writing_weights=centre,
        center_unembed=centre,
        fold_value_biases=process,
    )
    return model.to(inner.dtype, print_details=False).eval()
