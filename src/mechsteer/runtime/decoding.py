"""The generation loop."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechsteer.errors import InputError, ModelError
from mechsteer.runtime.batching import Decoder, NextLogits

Reply = tuple[int, ...]
_STEPS_BETWEEN_ACCELERATOR_SYNCS = 8


@dataclass(frozen=True)
class Decoding:
    """Greedy at temperature 0. A sampled reply depends on the seed and its stream, not on its batch."""

    max_new_tokens: int = 48
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        whole = all(isinstance(number, numbers.Integral) for number in (self.max_new_tokens, self.seed))
        if not (whole and self.max_new_tokens >= 1 and self.seed >= 0):
            raise InputError(f"Need whole numbers with max_new_tokens >= 1 and seed >= 0. Got {self}.")
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise InputError(f"Need temperature >= 0 and 0 < top_p <= 1. Got {self}.")

    def choose(self, logits: NextLogits, chance: Float[Tensor, " row"]) -> Int[Tensor, " row"]:
        if not self.temperature:
            return logits.argmax(-1)
        probabilities = (logits.float() / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked, order = probabilities.sort(descending=True)
            probabilities = probabilities.scatter(
                -1, order, ranked * (ranked.cumsum(-1) - ranked < self.top_p)
            )
        cumulative = probabilities.cumsum(-1)
        return torch.searchsorted(cumulative, chance[:, None] * cumulative[:, -1:])[:, 0].clamp(
            max=logits.shape[1] - 1
        )


def decode(
    decoder: Decoder, decoding: Decoding, stop_tokens: Sequence[int], streams: Sequence[int]
) -> list[Reply]:
    """Each row's new tokens, without the stop token. Finished rows leave the batch."""
    device, n_new = decoder.logits.device, decoding.max_new_tokens
    draws = [np.random.default_rng([decoding.seed, stream]).random(n_new) for stream in streams]
    chances = torch.tensor(1 - np.array(draws), dtype=torch.float32, device=device)
    stops = torch.tensor(stop_tokens, dtype=torch.long, device=device)
    written = torch.full((len(streams), n_new), -1, device=device)
    live = torch.arange(len(streams), device=device)
    finished = torch.zeros_like(live, dtype=torch.bool)
    sound = torch.ones((), dtype=torch.bool, device=device)
    for step in range(n_new):
        tokens = decoding.choose(decoder.logits, chances[live, step])
        sound &= (decoder.logits.gather(1, tokens[:, None])[:, 0].isfinite() | finished).all()
        finished |= torch.isin(tokens, stops)
        written[live, step] = tokens.masked_fill(finished, -1)
        if step == n_new - 1:
            break
        if device.type == "cpu" or step % _STEPS_BETWEEN_ACCELERATOR_SYNCS == 0:
            going = (~finished).nonzero()[:, 0].tolist()
            if not going:
                break
            if len(going) <= 0.85 * len(live):  # leaving copies the cache, so rows leave in company
                decoder.keep(going)
                live, finished, tokens = live[going], finished[going], tokens[going]
        decoder.feed(tokens)
    if not sound:
        raise ModelError(
            "The model's logits are NaN or infinite. Lower the strength, or use float32 or bfloat16."
        )
    return [tuple(token for token in row if token >= 0) for row in written.tolist()]
