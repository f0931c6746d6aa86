"""Attaching our hooks without touching anyone else's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from jaxtyping import Shaped
from torch import Tensor, nn

from mechsteer.errors import ModelError

Activation = Shaped[Tensor, "..."]
HookFn = Callable[[Activation], Activation | None]
_OWN_PACKAGES = ("mechsteer.", "torch.", "transformers.", "transformer_lens.", "accelerate.")


class _Finished(Exception):
    """Raised from the last hook that is needed, to skip the rest of a pass."""


def on_output(module: nn.Module, fn: HookFn, *, first: bool = False) -> Any:
    """Torch's own hook: unlike TransformerLens's, it has a handle on every version."""

    def hook(_module: nn.Module, _inputs: object, output: Any) -> Any:
        if not isinstance(output, tuple):
            return fn(output)
        changed = fn(output[0])
        return None if changed is None else (changed, *output[1:])

    return module.register_forward_hook(hook, prepend=first)


@contextlib.contextmanager
def user_hooks(
    point: Callable[[str], Any], hooks: Sequence[tuple[str, Callable[..., Any]]]
) -> Iterator[None]:
    """Attach hooks written for TransformerLens, `fn(activation, hook)`, and insist that each one fires.

    TransformerLens's own `hooks()` ignores a wrong name on some versions and removes other hooks on exit.
    """
    silent = {name for name, _ in hooks}

    def run(name: str, fn: Callable[..., Any], module: Any, _inputs: object, output: Activation) -> Any:
        silent.discard(name)
        if (conversion := getattr(module, "hook_conversion", None)) is None:
            return fn(output, hook=module)
        changed = fn(conversion.convert(output), hook=module)
        return None if changed is None else conversion.revert(changed)

    with contextlib.ExitStack() as stack:
        for name, fn in hooks:  # a partial counts as foreign, which these hooks are
            stack.enter_context(point(name).register_forward_hook(partial(run, name, fn)))
        yield
    if silent:
        raise never_fired(sorted(silent))


def never_fired(names: Sequence[str]) -> ModelError:
    return ModelError(
        f"The hook {', '.join(names)} exists but never fired. The model skips it: it may need a setting such "
        "as use_attn_result, or another module has replaced it. Switch it on, or choose another hook."
    )


@contextlib.contextmanager
def attached(
    point: Callable[[str], nn.Module],
    edits: Sequence[tuple[str, HookFn]],
    reads: Sequence[str] = (),
    *,
    stop_early: bool = False,
) -> Iterator[dict[str, Activation]]:
    """Apply `edits` and collect `reads` during one pass. Edits come before the user's hooks, reads after."""
    found: dict[str, Activation] = {}
    silent = {name for name, _ in edits}

    def editor(name: str, fn: HookFn) -> HookFn:
        def edit(activation: Activation) -> Activation | None:
            silent.discard(name)
            return fn(activation)

        return edit

    def reader(name: str) -> HookFn:
        def read(activation: Activation) -> None:
            found[name] = activation.clone()
            if stop_early and len(found) == len(set(reads)):
                raise _Finished

        return read

    with contextlib.ExitStack() as stack:
        for name, fn in reversed(edits):
            stack.enter_context(on_output(point(name), editor(name, fn), first=True))
        for name in reads:
            stack.enter_context(on_output(point(name), reader(name)))
        try:
            yield found
        except _Finished:
            return
    if missing := sorted(silent | (set(reads) - set(found))):
        raise never_fired(missing)


def _is_foreign(thing: object) -> bool:
    """Whether a hook or function is the user's, so that nothing may be assumed of it."""
    origin = getattr(thing, "__module__", None) or ""
    return origin == "transformer_lens.hook_points" or not origin.startswith(_OWN_PACKAGES)


def is_foreign_module(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(_OWN_PACKAGES)


def has_foreign_hooks(modules: Sequence[nn.Module]) -> bool:
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(everywhere) or any(
        _is_foreign(fn)
        for state in map(vars, modules)
        for fn in (
            *state["_forward_hooks"].values(),
            *state["_forward_pre_hooks"].values(),
            state.get("forward"),
        )
        if fn is not None
    )
