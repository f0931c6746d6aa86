"""A list of chat messages as the parts of a prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from mechsteer.errors import InputError

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
}


def is_conversation(value: object) -> bool:
    first = next(iter(_as_list(value) or ()), None)
    return isinstance(first, Mapping) and (
        {"role", "content"} <= set(first) or {"from", "value"} <= set(first)
    )


def read_turns(value: object) -> list[tuple[str, str]]:
    """(role, content) pairs. A table's cell may hold the list as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    messages = _as_list(value)
    if messages is None:
        raise InputError(
            'The messages are not a JSON list such as [{"role": "user", "content": "..."}]. '
            "Write them so, or pass columns={'text': NAME, 'history': None} to read plain prompts."
        )
    return [_turn(number, message) for number, message in enumerate(messages, start=1)]


def read_conversation(value: object) -> dict[str, Any]:
    """The last user turn is the text, the turns before it the history, and a reply after it the response."""
    turns = read_turns(value)
    parts: dict[str, Any] = {}
    if turns and turns[0][0] == "system":
        parts["system"] = turns.pop(0)[1]
    if turns and turns[-1][0] == "assistant":
        parts["response"] = turns.pop()[1]
    if not turns or turns[-1][0] != "user":
        raise InputError(
            "The messages must end with a user turn, or with one reply to it. Add or remove one."
        )
    return parts | {"text": turns[-1][1], "history": tuple(turns[:-1])}


def _turn(number: int, message: object) -> tuple[str, str]:
    if isinstance(message, Mapping):
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    elif len(pair := _as_list(message) or []) == 2:
        role, content = pair
    else:
        raise InputError(f"Message {number} is {message!r:.60}. Give it a role and a content.")
    known = _ROLES.get(str(role).strip().lower())
    if known is None:
        raise InputError(f"Message {number} has the role {role!r:.40}. Use system, user or assistant.")
    if (blocks := _as_list(content)) is not None:
        texts: list[Any] = [block.get("text") if isinstance(block, Mapping) else block for block in blocks]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str) or (isinstance(message, Mapping) and _as_list(message.get("tool_calls"))):
        raise InputError(f"Message {number} is not plain text. Remove images, tool calls and empty turns.")
    return known, content


def _as_list(value: Any) -> list[Any] | None:
    """pandas holds nested lists as arrays."""
    is_array = getattr(value, "ndim", 0) > 0
    return list(value) if is_array or isinstance(value, list | tuple) else None
