"""The one way from prompts to tokens, shared by recording, steering and scoring."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache, cached_property
from operator import itemgetter

from jinja2 import TemplateError

from mechsteer.errors import InputError, ModelError
from mechsteer.prompts.prompt import Prompt
from mechsteer.runtime.rows import Row
from mechsteer.runtime.wrappers import Wrapper

_SLOT = "\ue000"  # a private-use character that stands for the user's text in a template
_CHUNK = 512
_MIN_SENTENCE_TOKENS = 4
_SENTENCE_END = re.compile(r"[.?!:\n。？！]")
_MAX_CHARACTERS_PER_TOKEN = 100


class Encoder:
    def __init__(self, wrapper: Wrapper, chat: bool | None = None) -> None:
        self._wrapper = wrapper
        self.tokenizer = wrapper.model.tokenizer
        if self.tokenizer is None:
            raise ModelError("The model has no tokenizer. Set model.tokenizer.")
        if chat and not self.tokenizer.chat_template:
            raise InputError("chat=True needs a chat template, and this tokenizer has none. Use chat=False.")
        self.chat = bool(self.tokenizer.chat_template) if chat is None else chat
        self._frame = cache(self._render_frame)
        self._spelling = cache(lambda token: self.decode([token]))

    def encode(self, prompts: Sequence[Prompt], *, responses: bool = False, room: int = 0) -> list[Row]:
        """One row a prompt. `room` is the number of tokens that must still fit after it."""
        n_ctx, rows = self._wrapper.n_ctx, []
        for number, prompt in enumerate(prompts):
            if len(prompt.text) > n_ctx * _MAX_CHARACTERS_PER_TOKEN:
                raise self._too_long(number, prompt, f"{len(prompt.text):,} characters")
            if responses and not prompt.response:
                raise InputError(f"Row {number} ({prompt.excerpt}) has no response to read. Give it one.")
        for start in range(0, len(prompts), _CHUNK):
            chunk = prompts[start : start + _CHUNK]
            encoded = self._rows([self._render(prompt, prompt.text) for prompt in chunk])
            if responses:
                replies = self.tokens([prompt.response or "" for prompt in chunk])
                encoded = [row.with_reply(reply) for row, reply in zip(encoded, replies, strict=True)]
            rows += encoded
        for number, row in enumerate(rows):
            if len(row.ids) + room > n_ctx:
                size = f"{len(row.ids)} tokens" + (f" and needs {room} more for the reply" if room else "")
                raise self._too_long(number, prompts[number], size)
        return rows

    def blank(self) -> Row:
        """The row of a prompt that says nothing."""
        [row] = self._rows([self._render(Prompt(_SLOT), "")])
        return row if row.ids else Row((self.tokenizer.eos_token_id,), 1, (1, 1))

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def text_of(self, row: Row) -> str:
        """The prompt's own words. Raw text with no BOS begins at position 0, outside `row.text`."""
        start = 0 if row.text[0] == 1 else row.text[0]
        return self.decode(row.ids[start : row.text[1]])

    def sentence_breaks(self, row: Row) -> list[int]:
        """Where each later sentence begins within the row's text. A fragment joins its neighbour."""
        ids, breaks = row.ids[slice(*row.text)], [0]
        for after, token in enumerate(ids[:-_MIN_SENTENCE_TOKENS], start=1):
            if after - breaks[-1] > _MIN_SENTENCE_TOKENS and _SENTENCE_END.search(self._spelling(token)):
                breaks.append(after)
        return breaks[1:]

    def recognise(self, ids: Sequence[int]) -> Row:
        """The row for tokens that the user made. Its text is the last user turn, or else everything."""
        text = (min(1, len(ids) - 1), len(ids))
        if self.chat:
            [slot] = self._rows([self._render(Prompt(_SLOT), _SLOT)])
            before = slot.ids[: slot.text[0]]
            special = self.tokenizer.added_tokens_decoder
            opening = before[max((i for i, token in enumerate(before) if token in special), default=0) :]
            closing = slot.ids[slot.text[1] :]
            end = _find_last(ids, closing, len(ids))
            start = _find_last(ids, opening, end) if end > 0 else -1
            if start >= 0 and start + len(opening) < end:
                text = (start + len(opening), end)
        return Row(tuple(ids), len(ids), text)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Every end token that the model, the tokenizer or the chat template knows."""
        stops = {self.tokenizer.eos_token_id, *self._wrapper.end_tokens()}
        if self.chat:
            turns = [("user", "Hello"), ("assistant", _SLOT)]
            [after_reply] = self.tokens([self._template(turns, reply_follows=False).partition(_SLOT)[2]])
            added = self.tokenizer.added_tokens_decoder
            stops.update([token for token in after_reply if token in added and added[token].special][:1])
        return sorted(stops - {None})

    def _rows(self, rendered: list[tuple[str, int, int]]) -> list[Row]:
        texts = [text for text, _, _ in rendered]
        batch = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        bos, rows = self.tokenizer.bos_token_id, []
        wants_bos = not self.chat and bos is not None and self._wrapper.model.cfg.default_prepend_bos
        vocabulary = _integers(len(self.tokenizer))
        for (_, start, end), ids, offsets in zip(
            rendered, batch["input_ids"], batch["offset_mapping"], strict=True
        ):
            lead = [bos] if wants_bos and ids[:1] != [bos] else []
            first = bisect_right(offsets, start, key=itemgetter(1)) + len(lead)
            stop = bisect_left(offsets, end, key=itemgetter(0)) + len(lead)
            tokens = tuple(map(vocabulary.__getitem__, lead + ids))
            rows.append(Row(tokens, len(tokens), (max(first, 1), stop)))
        return rows

    def _render(self, prompt: Prompt, text: str) -> tuple[str, int, int]:
        """The model's input, and the characters of it that are `text`."""
        earlier = ((("system", prompt.system),) if prompt.system else ()) + prompt.history
        if not self.chat:
            before = "".join(f"{content}\n\n" for _, content in earlier)
            return before + text + (prompt.prefill or ""), len(before), len(before) + len(text)
        before, after = self._frame(earlier)
        whole = self._template([*earlier, ("user", text)])
        if not whole.endswith(after) or not whole.startswith(before.rstrip()):
            raise InputError(f"The chat template rewrites itself around {prompt.excerpt}. Use chat=False.")
        return whole + (prompt.prefill or ""), len(before), len(whole) - len(after)

    def _render_frame(self, earlier: tuple[tuple[str, str], ...]) -> tuple[str, str]:
        before, _, after = self._template([*earlier, ("user", _SLOT)]).rpartition(_SLOT)
        return before, after

    def _template(self, turns: Sequence[tuple[str, str]], reply_follows: bool = True) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=reply_follows, enable_thinking=False
            )
        except TemplateError as error:
            roles = ", ".join(role for role, _ in turns)
            raise InputError(f"The chat template refuses the turns {roles}: {error}. Change them.") from error

    def _too_long(self, number: int, prompt: Prompt, size: str) -> InputError:
        return InputError(
            f"Row {number} ({prompt.excerpt}) is too long: it has {size}, and the model's context is "
            f"{self._wrapper.n_ctx} tokens. Shorten it or leave it out."
        )


@cache
def _integers(n: int) -> list[int]:
    """Rows that share one object for each token id take a fifth of the memory."""
    return list(range(n))


def _find_last(ids: Sequence[int], part: tuple[int, ...], end: int) -> int:
    return next((i for i in range(end - len(part), -1, -1) if tuple(ids[i : i + len(part)]) == part), -1)
