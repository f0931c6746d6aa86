"""Checking that steering gives right numbers on the user's own model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, ModelError
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.runtime import live
from mechsteer.runtime.batching import Pass
from mechsteer.runtime.loading import logit_error
from mechsteer.runtime.pooling import POOLINGS, SENTENCES, token_span
from mechsteer.runtime.rows import Edit, Positions, Row, resid_post
from mechsteer.runtime.runner import Runner
from mechsteer.runtime.wrappers import IGNORED_CACHE, evaluating
from mechsteer.steering.policy import SteeringPolicy
from mechsteer.steering.steerer import ActivationSteerer
from mechsteer.storage import Json
from mechsteer.vectors.vector import Steer, SteeringVector

if TYPE_CHECKING:
    from pandas import DataFrame

Logits = Float[Tensor, "row vocab"]
_TEXTS = (
    "How do I harden an SSH server?",
    "Why is that?",
    "How do I keep a sourdough starter alive in winter?",
)
_REPLY = (40, 50)
_MODES: tuple[Positions, ...] = ("all", "last", "prompt")


@dataclass(frozen=True, repr=False)
class CheckReport(Tabular):
    """`rows` hold each check's name, whether it passed, and what was found."""

    model: Json
    path: str
    rows: list[Json]

    @property
    def passed(self) -> bool:
        return all(row["passed"] for row in self.rows)

    def tables(self) -> dict[str, DataFrame]:
        n_passed = sum(row["passed"] for row in self.rows)
        return {
            f"Model, run as {self.path}": table([self.model]),
            f"{n_passed} of {len(self.rows)} checks passed": table(self.rows),
        }


def check_model(model: Any, prompt: Prompt | str | None = None) -> CheckReport:
    """Run each way of computing a number against another, on `prompt` and two others."""
    checks = _Checks(model, PromptSet([_TEXTS[0] if prompt is None else prompt, *_TEXTS[1:]]))
    named: dict[str, Callable[[], str]] = {
        "one BOS": checks.one_bos,
        "hooks fire": checks.hooks_fire,
        "batched equals single": checks.batched,
        "cached equals uncached": checks.cached,
        "fast path equals plain": checks.fast,
        "the model's own cache works": checks.own_cache,
        "strength 0 equals baseline": checks.strength_zero,
        "hooks are removed": checks.hooks_removed,
    }
    rows = []
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, check in named.items():
            try:
                rows.append({"check": name, "passed": True, "detail": check()})
            except Exception as error:  # whatever the model raises is the finding
                detail = str(error) if isinstance(error, ModelError) else repr(error)
                rows.append({"check": name, "passed": False, "detail": detail})
    return CheckReport(checks.runner.provenance.summary(), checks.runner.path, rows)


def show_tokens(model: Any, prompt: Prompt | str, chat: bool | None = None) -> DataFrame:
    """A row a token: whether each pooling reads it, and whether each position mode steers it."""
    from pandas import DataFrame

    encoder, prompts = Runner(model, chat).encoder, PromptSet([prompt])
    [row] = encoder.encode(prompts, responses=bool(prompts[0].response))
    positions = range(len(row.ids))
    spans = {f"read_{pooling}": token_span(row, pooling) for pooling in POOLINGS if pooling != SENTENCES}
    spans |= {f"steer_{mode}": row.span(mode, len(row.ids)) for mode in _MODES}
    return DataFrame(
        {
            "position": positions,
            "token": [encoder.decode([token], special=True) for token in row.ids],
            **{name: [at in range(*span) for at in positions] for name, span in spans.items()},
        }
    )


class _Checks:
    """Each check returns what it found, or raises."""

    def __init__(self, model: Any, prompts: PromptSet) -> None:
        self.model, self.runner = model, Runner(model)
        self.wrapper = self.runner.wrapper
        if live.active_policies(self.wrapper):
            raise InputError("A steerer is active on this model. Check it outside the `with` block.")
        self.rows = self.runner.encoder.encode(prompts, room=len(_REPLY))
        self.tokens = torch.tensor([self.rows[0].ids], device=self.wrapper.device)
        self.tolerance = 1e-3 if self.wrapper.dtype == torch.float32 else 0.15
        self.hooks_before = self._hooks()
        noise = torch.randn(self.wrapper.d_model, generator=torch.Generator().manual_seed(0))
        self.vector = SteeringVector(noise, self.wrapper.n_layers // 2)

    def one_bos(self) -> str:
        bos = self.runner.encoder.tokenizer.bos_token_id
        count = next((n for n, token in enumerate(self.rows[0].ids) if token != bos), len(self.rows[0].ids))
        if count > 1:
            raise ModelError(
                f"The prompt begins with {count} BOS tokens. Mend the chat template or the text."
            )
        return f"the prompt begins with {count} BOS"

    def hooks_fire(self) -> str:
        hooks = [resid_post(layer) for layer in range(self.wrapper.n_layers)]
        last = self.runner.read(self.rows[:1], hooks, ["last"])[self.vector.hook, "last"][0]
        if not (norm := float(last.float().norm())) < torch.inf:
            raise ModelError("The activations are NaN or infinite. If this is float16, use bfloat16.")
        self.vector = replace(self.vector, typical_norm=norm)
        change = logit_error(self._plain(self._steer()), self._plain())
        if not change > 1e-3:
            raise ModelError(f"Steering {self.vector.hook} changes no logit. A hook of yours may undo it.")
        return f"on all {len(hooks)} layers, and steering moves the logits by {change:.0%}"

    def batched(self) -> str:
        rows = self._steered()
        return self._agree(self._decoded(rows), torch.cat([self._decoded([row]) for row in rows]))

    def cached(self) -> str:
        row = self._steered()[0]
        return self._agree(self._decoded([row]), self._scored(row.with_reply(_REPLY))[-1:])

    def fast(self) -> str:
        return self._agree(self._scored(self._steered()[0]), self._plain(self._steer()))

    def own_cache(self) -> str:
        wrapper, ids = self.wrapper, torch.arange(20, 28, device=self.wrapper.device)[None]
        mask, cache = torch.ones_like(ids), wrapper.new_cache(1)
        with evaluating(wrapper.modules()):
            wrapper.forward(ids[:, :-1], mask[:, :-1], cache)
            if not wrapper.cached_length(cache):
                raise ModelError(IGNORED_CACHE)
            return self._agree(wrapper.forward(ids[:, -1:], mask, cache)[:, -1], self.model(ids)[:, -1])

    def strength_zero(self) -> str:
        with ActivationSteerer(self.model, self.vector.at(0)):
            steered = self.model(self.tokens)
        if not steered.equal(self.model(self.tokens)):
            raise ModelError("Two runs of one prompt differ. If the model is training, call model.eval().")
        row = self.rows[0]
        edited = row.with_edits((Edit(self.vector.layer, lambda residual: residual + 0),))
        return self._agree(self._scored(edited), self._scored(row))

    def hooks_removed(self) -> str:
        if changed := len(self._hooks() ^ self.hooks_before):
            raise ModelError(f"{changed} hooks were left behind or lost.")
        return "the model has the hooks that it had"

    def _hooks(self) -> set[int]:
        """A bridge adds hooks for itself during its first pass, and those do not count."""
        return {
            key
            for module in self.wrapper.modules()
            for key, fn in (*module._forward_hooks.items(), *module._forward_pre_hooks.items())
            if not getattr(fn, "__module__", "").startswith("transformer_lens.model_bridge")
        }

    def _steer(self) -> Steer:
        return self.vector.at(1.0, "last", unit="norm")

    def _steered(self) -> list[Row]:
        return self.runner.edited(self.rows, [SteeringPolicy(self.runner, [self._steer()])])

    def _plain(self, *steers: Steer) -> Logits:
        with evaluating(self.wrapper.modules()), ActivationSteerer(self.model, steers):
            return self.model(self.tokens)[:, -1]

    def _decoded(self, rows: Sequence[Row]) -> Logits:
        """The logits after a short reply is fed, token by token, through the cache."""
        with self.runner.job() as backend:
            if len(rows) > 1 and getattr(backend, "exact_shapes", False):  # such rows are never padded
                return torch.cat([self._decoded([row]) for row in rows])
            decoder = backend.decoder(rows, len(_REPLY))
            for token in _REPLY:
                decoder.feed(torch.full((len(rows),), token, device=self.wrapper.device))
            return decoder.logits

    def _scored(self, row: Row) -> Logits:
        passes: list[Pass] = []
        with self.runner.job() as backend:
            backend.run([row], (), passes.append)
        assert passes[0].logits is not None
        return passes[0].logits[passes[0].predictions[0].tolist()]

    def _agree(self, found: Logits, expected: Logits) -> str:
        error = logit_error(found, expected)
        detail = f"relative error of the logits {error:.1e}, limit {self.tolerance:g}"
        if not error <= self.tolerance:
            raise ModelError(detail)
        return detail
