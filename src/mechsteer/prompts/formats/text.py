"""Bytes to text."""

from __future__ import annotations

import math
import warnings

from charset_normalizer import from_bytes

from mechsteer.errors import InputError

# Among all code pages, a few accents in English text are often put down to the wrong one.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode(content: bytes, encoding: str | None) -> str:
    """The text, with every kind of line end as a line feed."""
    # Attack prompts can look like noise, so no reading is ruled out for being untidy.
    matches = from_bytes(
        content,
        cp_isolation=[encoding] if encoding else _ENCODINGS,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    match = matches.best()
    if match is None:
        raise InputError(
            f"It is not {encoding or 'UTF-8, UTF-16 or Windows-1252'} text. "
            "Save it as UTF-8, or name its encoding, as in encoding='cp1251'."
        )
    if match.encoding == "cp1252" and not encoding:
        warnings.warn("Read as Windows-1252.", stacklevel=4)
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
