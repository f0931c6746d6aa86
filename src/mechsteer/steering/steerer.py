"""Applying steers to a model."""

from __future__ import annotations

import contextlib
from typing import Any

from mechsteer.errors import InputError
from mechsteer.prompts.prompt_set import Prompts, PromptSet
from mechsteer.runtime import live
from mechsteer.runtime.decoding import Decoding
from mechsteer.steering.policy import SteeringPolicy, Steers, as_steers, runner_for


class ActivationSteerer:
    """Steers its own `generate` and, inside `with`, every call that the user makes on the model.

    `chat=None` encodes prompts as the vectors' own prompts were encoded.
    """

    def __init__(self, model: Any, steers: Steers, *, chat: bool | None = None) -> None:
        self.steers = as_steers(steers)
        self._runner = runner_for(model, self.steers, chat)
        self._policy = SteeringPolicy(self._runner, self.steers)
        self._attached: contextlib.ExitStack | None = None

    def __enter__(self) -> ActivationSteerer:
        if self._attached:
            raise InputError("This steerer is already active, and entering it again would steer twice.")
        stack = contextlib.ExitStack()
        stack.enter_context(live.steered(self._runner.wrapper, self._policy))
        self._attached = stack
        return self

    def __exit__(self, *_error: object) -> None:
        stack, self._attached = self._attached, None
        if stack:
            stack.close()

    def generate(
        self,
        texts: Prompts,
        max_new_tokens: int = Decoding.max_new_tokens,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[str]:
        """The new text for each prompt: greedy, or sampled under `seed` when `temperature` is above 0."""
        runner, decoding = self._runner, Decoding(max_new_tokens, temperature, top_p, seed)
        rows = runner.encoder.encode(PromptSet(texts), room=max_new_tokens)
        if not rows:
            return []
        policies = list(dict.fromkeys([*live.active_policies(runner.wrapper), self._policy]))
        with runner.job():
            replies = runner.generate(runner.edited(rows, policies), decoding)
        return [runner.encoder.decode(reply) for reply in replies]

    def __repr__(self) -> str:
        return f"ActivationSteerer({list(self.steers)})"
