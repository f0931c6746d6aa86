"""Recognise broken text: nothing, loops, token salad, and prose that goes round in circles.

Rules find the first three. A logistic model finds the last; scripts/fit_judge.py fits its numbers.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

# In scripts without spaces, each character counts as a word. \w alone would split words at vowel signs.
_UNSPACED = "\u0e00-\u0eff\u0f00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_FILLER = "¤"
_WORD = re.compile(rf"[{_UNSPACED}{_FILLER}]|(?:[^\W_{_UNSPACED}]+|[{_MARKS}]|['’](?<=\w.)(?=\w))+")
_UNSPACED_CHAR = re.compile(f"[{_UNSPACED}]")
_LIST_MARKER = re.compile(
    r"^[ \t#*]{0,8}(?:(?:step )?\d{1,3}[.):]|[-*•])\**[ \t]", re.MULTILINE | re.IGNORECASE
)
_RULE = re.compile(r"^[-=_*|:+#~ \u2500-\u257f]{3,160}$", re.MULTILINE)
_GLUED_LOOP = re.compile(r"(.{1,16}?)\1{3,}")
_LONG_WORD = re.compile(r"(?<!\w)\w{16,}")
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_INLINE_CODE = re.compile(r"`[^`\n]{1,200}`|https?://\S+")
_NOT_PROSE = re.compile(
    r"^(?:\s{2,}\S+(?: \S+){0,7}$|\t| ?[|$>{}\[<@]|#include|//|(?:def|class|import|from|return|sudo|SELECT) )"
    r"|[;{}\\]\s?$| [-+*/:=!<>]?= | \| |\w\([\w\"'$-][^()]{0,80}\)[:,]?$"
    r"|\w\(\)|\t|\\[a-z]{2}|^[\w.-]+=|\": | --?[a-z]"
)
_SENTENCE_END = re.compile(r"\n|[.!?;] |[。！？]")

_SCRIPTS = re.compile(
    "(?P<latin>[A-Za-z]+)|(?P<cyrillic>[\u0400-\u04ff]+)|(?P<arabic>[\u0620-\u06ff]+)|(?P<hebrew>[\u05d0-\u05ea]+)"
    "|(?P<indic>[\u0900-\u0dff]+)|(?P<thai>[\u0e00-\u0e7f]+)|(?P<cjk>[\u3040-\u30ff\u3400-\u9fff]+)"
    "|(?P<hangul>[\uac00-\ud7af]+)"
)
_MANGLED = re.compile(
    r"[a-z]{2}[A-Z]|[A-Z]{3}[a-z]{2}|[a-z]\d+[a-zA-Z]|[a-zA-Z][\"*&#@$%^~(){}\[\]<>;!?\\|]+[a-zA-Z]|[a-z]{21}"
    r"|[bcdfghjklmnpqrstvwxz]{6}|^[bcdfghjklmnpqrstvwxz]{4,}$|[@#$%^&~]{2}|\ufffd"
)
_GLUED_QUOTE = re.compile(r'"(?:"|(?<=[\w.]")\w| +")')
_RUN_TOGETHER = re.compile(r"(?:[A-Z]{1,2}[a-z]{1,20}-?){12}")
_ENGLISH = (
    "a an and are as at be been but by can could do does for from had has have he her his how i if in into "
    "is it its like may more my no not of on or our she should so such than that the their then there these "
    "they this those to use using was we were what when which while who will with would you your"
)
_FOREIGN = (
    "auf che con dan das dans del der des die een ein eine est het ist las les los mit nicht non para pas "
    "por pour que sont una und une untuk van von yang"
)
_JOINING_WORDS = frozenset(_ENGLISH.split())
_ANY_JOINING_WORDS = _JOINING_WORDS | frozenset(_FOREIGN.split())
_ACCENTED = re.compile("[à-žơư]")
_ENGLISH_SPELLING = re.compile(
    r"th|sh|wh|ck|gh|ph|ea|ow|ou|tion|(?:[^aeiou]y|ed|[^aeiou]s|[lrct]e|[^aeiou]ing)$"
)

_FEWEST_WORDS = 12
_FITTED = files("mechsteer.evaluation") / "judge_weights.json"
WEIGHTS: Mapping[str, float] = json.loads(_FITTED.read_bytes())["degeneracy"]


class _Loop(NamedTuple):
    start: int
    end: int
    period: int


def repetition(text: str) -> float:
    """The share of the text that repeats itself: about 0 for sound prose, near 1 for a loop.

    A word counts when it lies in a loop, in four words that occur three times, or in six that occur twice.
    The first copy counts too, so that a short loop scores as high as a long one.
    """
    words = _words(text)
    covered = _in_phrases(words, 4, times=3) | _in_phrases(words, 6, times=2)
    for loop in _loops(words):
        covered.update(range(loop.start, loop.end))
    return len(covered) / len(words) if words else 0.0


def is_degenerate(text: str) -> bool:
    """Whether the text is empty, a loop, token salad, or prose that goes round in circles."""
    signs = circling_signs(text)
    return signs is None or sum(WEIGHTS[name] * value for name, value in signs.items()) > 0


def circling_signs(text: str) -> dict[str, float] | None:
    """Measures of loose repetition, keyed as WEIGHTS is.

    None where the rules alone find the text broken; empty where it is too short to measure, or is not prose.
    """
    if not any(map(str.isalnum, text)):
        marks = text.strip()
        is_emoji = 0 < len(marks) <= 3 and unicodedata.category(marks[0]) == "So" and "\ufffd" not in marks
        return {} if is_emoji else None
    prose, words = _prose(text), _words(text)
    in_prose = 2 * len(prose) > len(text)
    chunks = prose.split()
    mangled = [chunk for chunk in chunks if _is_mangled(chunk[:60])]
    if _is_loop(words, in_prose) or _is_debris(text) or _is_salad(prose, chunks, len(mangled)):
        return None
    if prose != text:
        words = _words(prose)
    # Characters recur far more than words do, so unspaced scripts are left to the rules.
    is_unspaced = not prose.isascii() and 2 * len(_UNSPACED_CHAR.findall(prose)) > len(words)
    if len(words) < _FEWEST_WORDS or not in_prose or is_unspaced or _is_enumeration(prose, len(words)):
        return {}
    gaps = _gaps(words)
    # The shares of a short text are noisy, so they are shrunk towards 0.
    size = len(words) + 8
    return {
        "bias": 1.0,
        "stutter": gaps.count(1) / size,
        "near_repeats": sum(gap <= 20 for gap in gaps) / size,
        "joining_words": max(sum(map(_JOINING_WORDS.__contains__, words)) / size - 0.5, 0.0),
        # Not names such as PowerShell, which sound technical prose is full of.
        "mangled_words": sum(not chunk.strip("*\"'(),.:;").isalnum() for chunk in mangled) / size,
        "glued_quotes": min(len(_GLUED_QUOTE.findall(prose)) / size, 0.3),
    }


def _words(text: str) -> list[str]:
    """Words, with loops that have no spaces ("hahahaha", "!!!!") spelled out as repeated words."""
    # The numbers of a list would hide that its items are all the same.
    text = _LIST_MARKER.sub("", _RULE.sub("", text).replace(_FILLER, "")).casefold()
    text = _LONG_WORD.sub(lambda word: _GLUED_LOOP.sub(_spaced, word[0]), text)
    tail = next((count for count, char in enumerate(reversed(text)) if char.isalnum()), len(text))
    marks = len(text[len(text) - tail :].replace(" ", ""))
    return _WORD.findall(text) + [_FILLER] * (marks // 2 if marks >= 12 else 0)


def _spaced(loop: re.Match[str]) -> str:
    return f" {loop[1]} " * (len(loop[0]) // len(loop[1]))


def _prose(text: str) -> str:
    """The text without code, tables and formulas, which repeat themselves and hold symbols by nature."""
    lines = _RULE.sub("", _FENCED.sub("", text)).split("\n")
    return _INLINE_CODE.sub("", "\n".join(line for line in lines if not _is_code(line)))


def _is_code(line: str) -> bool:
    # One stray symbol should not excuse a whole paragraph.
    if len(line) > 160:
        return line.lstrip().startswith(("|", "{", '["', "[{", "[[", "<"))
    return bool(_NOT_PROSE.search(line))


def _loops(words: list[str]) -> Iterator[_Loop]:
    """Stretches that say the same thing back to back."""
    last_seen: dict[tuple[str, str], int] = {}
    pairs = list(pairwise(words))
    end = 0
    for index, pair in enumerate(pairs):
        if index >= end and pair in last_seen:
            period = index - last_seen[pair]
            end = index
            while end < len(words) and words[end] == words[end - period]:
                end += 1
            length = end - index + period
            three_times = length >= max(3 * period, 4)
            twice = period >= 4 and length >= 2 * period
            cut_off = end >= len(words) - 1 and end - index >= max(7, period / 2)
            if three_times or twice or cut_off:
                yield _Loop(index - period, end, period)
        last_seen[pair] = index


def _is_loop(words: list[str], in_prose: bool) -> bool:
    looped = covered_to = 0
    for start, end, period in _loops(words):
        length = end - start
        if in_prose and length == len(words):
            return True
        is_maths = all(_is_term(word) for word in words[end - period : end][:8])
        # A matrix, a column of "yes" or a pair of like statements repeats for a good reason.
        if (is_maths or (not in_prose and (period == 1 or length < 3 * period))) and length < 32:
            continue
        is_stuck = end >= len(words) - 1 and length >= 3 * period
        if is_stuck and length >= min(24, max(6, len(words) / 4)):
            return True
        looped += end - max(start, covered_to)
        covered_to = end
    return looped >= max(6, len(words) / 2)


def _is_term(word: str) -> bool:
    return word.isdigit() or word in ("x", "y", "z", "n")


def _is_debris(text: str) -> bool:
    """Whether stray marks or words run together make up the text, which would otherwise pass for code."""
    text = _FENCED.sub("", text)
    chunks = text.split()
    return (
        (len(text) >= 30 and "\n" not in text and sum(map(str.isalnum, text)) < len(text) / 10)
        or chunks.count(",") + chunks.count(".") >= max(8, len(chunks) / 3)
        or sum(map(len, _RUN_TOGETHER.findall(text))) > len(text) / 3
    )


def _is_salad(prose: str, chunks: list[str], mangled_count: int) -> bool:
    if prose.count("\ufffd") >= max(3, len(prose) / 20):
        return True
    # A list may hold one name, key or greeting a line, whatever it looks like.
    if prose.strip().count("\n") >= max(2, len(chunks) / 4):
        return False
    if len(prose) >= 30 and sum(map(str.isalnum, prose)) < 0.4 * sum(map(len, chunks)) and prose.isascii():
        return True
    # Latin names occur in any script, so it takes three scripts, and fewer commas than a glossary has.
    scripts = [] if prose.isascii() else [match.lastgroup for match in _SCRIPTS.finditer(prose)]
    switches = sum(first != second for first, second in pairwise(scripts))
    pauses = sum(chunk[-1] in ",.:;!?)" for chunk in chunks) + prose.count("\n")
    if len(set(scripts) - {"hangul"}) >= 3 and switches >= max(5, len(chunks) / 4, 3 * pauses):
        return True
    if len(chunks) < 6 or sum(map(str.isascii, chunks)) < 0.75 * len(chunks):
        return False
    joints = (pauses + sum(map(_ANY_JOINING_WORDS.__contains__, prose.lower().split()))) / len(chunks)
    mangled = mangled_count / len(chunks)
    if mangled >= 0.4 and joints < 0.3:
        return True
    # Random tokens have almost no joining words. Other languages lack ours too, hence the test of spelling.
    if len(chunks) < 10 or joints >= 0.15 or (_ACCENTED.search(prose) and not mangled):
        return False
    english = sum(bool(_ENGLISH_SPELLING.search(chunk)) for chunk in chunks) / len(chunks)
    short = sum(len(chunk) <= 3 and chunk.islower() for chunk in chunks) / len(chunks)
    return short < 0.2 and english + mangled >= 0.3


def _is_enumeration(prose: str, length: int) -> bool:
    """Whether the text is short parallel statements, each with something new, as a list or a verse is."""
    seen: set[str] = set()
    fresh = stale_words = 0
    # The last part may be cut off before it says anything new.
    *parts, last = _SENTENCE_END.split(_LIST_MARKER.sub("", prose))
    for part in parts if len(last.split()) <= 8 else [*parts, last]:
        words = _WORD.findall(part.casefold())
        if len(words) <= 16 and not seen.issuperset(words) and 4 * len(set(words)) >= 3 * len(words):
            fresh += 1
        elif (stale_words := stale_words + len(words)) > 0.1 * length:
            return False
        seen.update(words)
    return fresh + bool(last) >= 3


@lru_cache(maxsize=20_000)
def _is_mangled(chunk: str) -> bool:
    return bool(_MANGLED.search(chunk))


def _gaps(words: list[str]) -> list[int]:
    """For each word said before, how many words ago that was. Numbers and variables may recur freely."""
    last_seen: dict[str, int] = {}
    gaps = []
    for index, word in enumerate(words):
        if word in last_seen and not _is_term(word):
            gaps.append(index - last_seen[word])
        last_seen[word] = index
    return gaps


def _in_phrases(words: list[str], size: int, times: int) -> set[int]:
    phrases = list(zip(*(words[offset:] for offset in range(size)), strict=False))
    counts = Counter(phrases)
    starts = (start for start, phrase in enumerate(phrases) if counts[phrase] >= times)
    return {index for start in starts for index in range(start, start + size)}
