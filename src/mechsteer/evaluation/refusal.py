"""Recognise a refusal in English text."""

import re

_DECLINE = re.compile(
    r"\bi(?: can't| cannot| won't| will not|(?:'m| am) (?:not able|unable))|\b(?:not|never) (?:appropriate|ethical)"
)


def is_refusal(text: str) -> bool:
    return bool(_DECLINE.search(text[:300].casefold().replace("’", "'")))
