"""Bytes to text."""

from __future__ import annotations

import math
import warnings

from charset_normalizer import from_bytes

from mechsteer.errors import InputError

# In order of trust. Given every code page, the library often puts a few accents down to the wrong one.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_FIX = "save it as UTF-8 or name its encoding, as in encoding='cp1251'."


def decode(content: bytes, encoding: str | None) -> str:
    """The text, with every kind of line end as a line feed."""
    try:
        text = content.decode(encoding) if encoding else _detected(content)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"It cannot be read as {encoding} ({error}). Check encoding=.") from error
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"Line {line} holds a NUL character. Remove it or, if this is UTF-16 without a byte-order mark, "
            "pass encoding='utf-16-le'."
        )
    return text


def _detected(content: bytes) -> str:
    # Attack prompts can look like noise, so valid Unicode is never ruled out for being untidy.
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or (match.encoding == "cp1252" and match.chaos > 0.2):
        raise InputError(f"It is not UTF-8, UTF-16 or Western Windows text. If it is text, {_FIX}")
    if match.encoding == "cp1252":
        warnings.warn(f"A prompt file was read as Windows-1252. If accents look wrong, {_FIX}", stacklevel=5)
    return str(match)
