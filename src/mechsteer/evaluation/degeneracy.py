"""Recognise broken text: nothing, loops and token salad."""

import re
from collections import Counter

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_]+(?:['’]\w+)?")


def repetition(text: str) -> float:
    """The share of the text that repeats itself: about 0 for sound prose, near 1 for a loop."""
    words = _WORD.findall(text.casefold())
    covered: set[int] = set()
    for size, times in ((2, 3), (6, 2)):
        grams = list(zip(*(words[i:] for i in range(size)), strict=False))
        counts = Counter(grams)
        for start, gram in enumerate(grams):
            if counts[gram] >= times:
                covered.update(range(start, start + size))
    return len(covered) / len(words) if words else 0.0


def is_degenerate(text: str) -> bool:
    return not _WORD.search(text) or repetition(text) > 0.6
