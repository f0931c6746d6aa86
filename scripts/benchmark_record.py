"""Time recording against a Hugging Face hook loop, run_with_cache, and steering-vectors if it is installed.

Every contender reads the same layers in the same dtype. mechsteer also writes its traces to disk.
"""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timing import SMOLLM, arguments, plain_model, race, rendered, sample
from transformers import AutoTokenizer

import mechsteer as ms

BATCH = 16


def batches(tokenizer: Any, texts: list[str], device: str) -> Iterator[Any]:
    for start in range(0, len(texts), BATCH):
        options = {"padding": True, "padding_side": "right", "add_special_tokens": False}
        yield tokenizer(texts[start : start + BATCH], return_tensors="pt", **options).to(device)


def pooled(residual: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = mask.sum(1)
    mean = (residual * mask[..., None]).sum(1) / lengths[:, None]
    return mean.cpu(), residual[torch.arange(len(mask)), lengths - 1].cpu()


def hook_loop(model: Any, tokenizer: Any, texts: list[str], layers: range) -> list[object]:
    blocks = model.base_model.layers if hasattr(model.base_model, "layers") else model.base_model.h
    found, kept = [], []
    handles = [blocks[layer].register_forward_hook(lambda _m, _i, out: found.append(out)) for layer in layers]
    for batch in batches(tokenizer, texts, model.device):
        model(**batch)
        kept += [pooled(out[0] if isinstance(out, tuple) else out, batch.attention_mask) for out in found]
        found.clear()
    for handle in handles:
        handle.remove()
    return kept


def cache_loop(model: Any, tokenizer: Any, texts: list[str], layers: range, *, tuned: bool) -> list[object]:
    """Tuned means sorted by length, and stopped after the deepest layer."""
    names, kept = [f"blocks.{layer}.hook_resid_post" for layer in layers], []
    if tuned:
        texts = sorted(texts, key=lambda text: len(tokenizer(text).input_ids))
    options = {"stop_at_layer": layers[-1] + 1} if tuned else {}
    for batch in batches(tokenizer, texts, model.cfg.device):
        mask = batch.attention_mask
        _, cache = model.run_with_cache(batch.input_ids, attention_mask=mask, names_filter=names, **options)
        kept += [pooled(cache[name], mask) for name in names]
    return kept


def save_qwen_shape(folder: str) -> None:
    """Random weights in Qwen3.5's layout, three linear-attention layers to one full, at a size a CPU runs."""
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 32,
        "vocab_size": len(tokenizer),
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**sizes, **heads, linear_num_key_heads=3, linear_num_value_heads=6)
    Qwen3_5ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("-n", type=int, default=256)
    parser.add_argument("--layers", type=int, nargs=2, default=(8, 22), metavar=("FIRST", "LAST"))
    parser.add_argument("--raw", action="store_true", help="no chat template")
    parser.add_argument(
        "--qwen-shape", action="store_true", help="a small random Qwen3.5 in place of --model"
    )
    parser.add_argument("--only", nargs="*", default=[], help="words that pick among the peers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.qwen_shape:
            options.model = f"{scratch}/qwen"
            save_qwen_shape(options.model)
        model = ms.load_model(options.model, dtype=options.dtype, device=options.device)
        plain, tokenizer = plain_model(options.model, options)
        chat, prompts = bool(tokenizer.chat_template) and not options.raw, sample(options, options.n)
        texts, layers = (
            rendered(tokenizer, prompts.texts, chat),
            range(options.layers[0], options.layers[1] + 1),
        )
        peers: dict[str, Callable[[], object]] = {
            "Hugging Face hook loop": lambda: hook_loop(plain, tokenizer, texts, layers),
            "run_with_cache loop": lambda: cache_loop(model, tokenizer, texts, layers, tuned=False),
            "run_with_cache, tuned": lambda: cache_loop(model, tokenizer, texts, layers, tuned=True),
        }
        if importlib.util.find_spec("steering_vectors"):
            from steering_vectors import extract_activations

            pairs = list(zip(texts[::2], texts[1::2], strict=False))
            peers["steering-vectors"] = lambda: extract_activations(
                plain, tokenizer, pairs, list(layers), batch_size=BATCH
            )
        peers = {
            name: run for name, run in peers.items() if any(word in name for word in options.only or [""])
        }

        def record() -> object:
            folder = f"{tempfile.mkdtemp(dir=scratch)}/traces"
            return ms.ActivationLogger(model, layers=layers, chat=chat).record(prompts, to=folder)

        print(f"{type(model).__name__}, {options.dtype}, {len(prompts)} prompts, chat={chat}")
        race(peers | {"mechsteer": record}, options.repeats)


if __name__ == "__main__":
    main()
