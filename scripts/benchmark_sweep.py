"""Time a sweep over strengths against Hugging Face's generate, and what steering adds to decoding.

The peers only generate. `evaluate` also runs the baseline, judges, and scores likelihood, relevance and KL.
"""

from __future__ import annotations

from typing import Any

import torch
from timing import arguments, plain_model, race, rendered, sample

import mechsteer as ms


def generate(
    model: Any, tokenizer: Any, texts: list[str], layer: int, steps: torch.Tensor, n_tokens: int
) -> Any:
    """One batch, in which row i is steered by `steps[i]`."""
    options = {"padding": True, "padding_side": "left", "add_special_tokens": False}
    batch = tokenizer(texts, return_tensors="pt", **options).to(model.device)
    block = model.base_model.layers[layer]
    with block.register_forward_hook(lambda _module, _inputs, out: out + steps[:, None].to(out)):
        return model.generate(
            **batch, max_new_tokens=n_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("-n", type=int, default=16)
    parser.add_argument("--strengths", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--overhead", action="store_true", help="time decoding with and without a steer")
    options = parser.parse_args()
    model = ms.load_model(options.model, dtype=options.dtype, device=options.device)
    starter = ms.starter_prompts()
    [vector] = ms.build_refusal_vectors(model, starter.sample(16), layers=[options.layer])
    # Half are benign, since those alone are scored for KL.
    benign = starter.filter(lambda prompt: prompt.request_key not in vector.fitted_on, label="benign")
    prompts = sample(options, options.n // 2) + benign.sample(options.n // 2, seed=options.seed)
    if options.overhead:
        # Too weak to change a reply, so both decode the same tokens.
        steerers = {"no steer": [], "one steer": [vector.at(1e-6)]}
        bound = {name: ms.ActivationSteerer(model, steers) for name, steers in steerers.items()}
        race(
            {name: lambda s=s: s.generate(prompts, options.tokens) for name, s in bound.items()},
            options.repeats,
        )
        return

    plain, tokenizer = plain_model(options.model, options)
    texts, strengths = rendered(tokenizer, prompts.texts, True), torch.linspace(-1, 1, options.strengths)
    steps = strengths[:, None, None] * vector.direction.expand(len(texts), -1)
    conditions = {f"{strength:+.2f}": vector.at(strength) for strength in strengths.tolist()}
    contenders = {
        "generate, a batch for each strength": lambda: [
            generate(plain, tokenizer, texts, options.layer, step, options.tokens) for step in steps
        ],
        "generate, one batch": lambda: generate(
            plain, tokenizer, texts * len(steps), options.layer, steps.flatten(0, 1), options.tokens
        ),
        "evaluate": lambda: ms.evaluate(
            model, prompts, conditions, max_new_tokens=options.tokens, controls=False
        ),
        "evaluate, with controls": lambda: ms.evaluate(
            model, prompts, conditions, max_new_tokens=options.tokens
        ),
    }
    race(contenders, options.repeats)


if __name__ == "__main__":
    main()
