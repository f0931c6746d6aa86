"""Batched reading, scoring and generation on the user's model, which is left as it was found."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechsteer.display import progress
from mechsteer.runtime import live
from mechsteer.runtime.batching import Backend, Pass, in_batches, prediction_cost, token_budget
from mechsteer.runtime.choice import choose_backend
from mechsteer.runtime.decoding import Decoding, Reply, decode
from mechsteer.runtime.encoder import Encoder
from mechsteer.runtime.pooling import Pooled, pool, require_poolable
from mechsteer.runtime.provenance import Provenance, describe_model
from mechsteer.runtime.rows import Row
from mechsteer.runtime.wrappers import evaluating, wrap

_CPU_CACHE_BYTES = 2**30
_MAX_DECODING_ROWS = 512


class Runner:
    """Runs rows with exactly the edits that they carry, even inside a steerer's `with` block."""

    def __init__(self, model: Any, chat: bool | None = None) -> None:
        self.wrapper = wrap(model)
        self.encoder = Encoder(self.wrapper, chat)
        self._backend: Backend | None = None
        self.path = ""  # which backend ran last, and why

    @cached_property
    def provenance(self) -> Provenance:
        return describe_model(self.wrapper, self.encoder)

    @contextlib.contextmanager
    def job(self, hooks: Sequence[str] = ()) -> Iterator[Backend]:
        """Calls within one job share a backend, so the model and its hooks must not change during it."""
        if self._backend is not None:
            yield self._backend
            return
        wrapper, modules = self.wrapper, self.wrapper.modules()
        wrapper.locate()
        try:
            with evaluating(modules), live.paused(wrapper), wrapper.mend_cache(), torch.no_grad():
                self._backend, self.path = choose_backend(wrapper, modules, hooks)
                yield self._backend
        finally:
            self._backend = None

    def read(self, rows: Sequence[Row], hooks: Sequence[str], poolings: Sequence[str]) -> Pooled:
        """Each row's pooled activations. Nothing runs past the deepest hook."""
        require_poolable(rows, poolings)
        results: dict[tuple[str, str], list[Any]] = {}

        def keep(done: Pass) -> None:
            members = [rows[member] for member in done.members]
            for name, values in pool(
                done, members, poolings, self.encoder, centre=self.wrapper.ignores_mean
            ).items():
                column = results.setdefault(name, [None] * len(rows))
                for member, value in zip(done.members, values, strict=True):
                    column[member] = value
            advance(len(members))

        with self.job(hooks) as backend, progress("Reading", len(rows)) as advance:
            backend.run(rows, hooks, keep)
        return results

    def edited(self, rows: Sequence[Row], policies: Sequence[live.Policy]) -> list[Row]:
        """`rows` with the edits that `policies` give them. Gates read the rows as they came."""
        read = cache(partial(self.read, rows))
        decided = [policy.edits(rows, read) for policy in policies]
        return [row.with_edits(sum(edits, ())) for row, *edits in zip(rows, *decided, strict=True)]

    def generate(self, rows: Sequence[Row], decoding: Decoding, streams: Sequence[int] = ()) -> list[Reply]:
        """Rows that are alike are generated once, so an unedited row gets exactly the baseline's reply."""
        keys = list(
            zip(rows, (streams or range(len(rows))) if decoding.temperature else [0] * len(rows), strict=True)
        )
        jobs = sorted(dict.fromkeys(keys), key=lambda job: (-len(job[0].ids), job[0].ids))
        replies: dict[tuple[Row, int], Reply] = {}

        def cost(batch: Sequence[int], item: int) -> float:
            width = len(jobs[batch[0] if batch else item][0].ids)
            padded = width != len(jobs[item][0].ids)
            if (padded and getattr(backend, "exact_shapes", False)) or len(batch) == _MAX_DECODING_ROWS:
                return math.inf
            return width + decoding.max_new_tokens

        def run(batch: list[int]) -> None:
            chosen = [jobs[item] for item in batch]
            decoder = backend.decoder([row for row, _ in chosen], decoding.max_new_tokens)
            written = decode(decoder, decoding, self.encoder.stop_tokens, [stream for _, stream in chosen])
            replies.update(zip(chosen, written, strict=True))
            advance(len(batch))

        with self.job() as backend, progress("Generating", len(jobs)) as advance:
            in_batches(range(len(jobs)), cost, self._cache_budget(), run)
        return [replies[key] for key in keys]

    def log_likelihoods(self, rows: Sequence[Row]) -> list[Float[np.ndarray, " reply_token"]]:
        """The log-probability of each token after the prompt."""
        scored = [row for row in dict.fromkeys(rows) if len(row.ids) > row.n_prompt]
        results: dict[Row, Float[Tensor, " reply_token"]] = {}

        def keep(done: Pass, members: list[Row]) -> None:
            assert done.logits is not None
            logits, device = done.logits.float(), done.logits.device
            where = torch.as_tensor(np.concatenate(done.predictions), device=device)
            targets = torch.tensor(
                [token for row in members for token in row.ids[row.n_prompt :]], device=device
            )
            peak = logits.amax(-1, keepdim=True)
            chosen = logits[where, targets] - peak[where, 0]
            chosen -= (
                logits.sub_(peak).exp_().sum(-1).log_()[where]
            )  # in place: logits are the largest tensor
            results.update(zip(members, chosen.split([len(part) for part in done.predictions]), strict=True))

        self._predict(scored, keep)
        return [
            results[row].cpu().numpy() if row in results else np.zeros(0, dtype=np.float32) for row in rows
        ]

    def divergences(
        self,
        references: Sequence[Row],
        rows: Sequence[Row],
        around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> list[float]:
        """Mean KL(reference, row) over a reply that both share. `around()` encloses the runs of `rows`."""
        pairs: dict[Row, list[Row]] = {}
        for reference, row in dict.fromkeys(zip(references, rows, strict=True)):
            if len(row.ids) > row.n_prompt:
                pairs.setdefault(reference, []).append(row)
        order, results = list(pairs), {}

        def run(batch: list[int]) -> None:
            known: dict[Row, tuple[Float[Tensor, "token vocab"], Float[Tensor, " token"]]] = {}
            against: dict[Row, list[Row]] = {}
            for reference in (order[item] for item in batch):
                for row in pairs[reference]:
                    against.setdefault(row, []).append(reference)

            def keep_reference(done: Pass, members: list[Row]) -> None:
                for row, log_probs in zip(members, _log_probs(done), strict=True):
                    probs = log_probs.exp()
                    known[row] = probs, torch.linalg.vecdot(probs, log_probs)

            def compare(done: Pass, members: list[Row]) -> None:
                for row, log_probs in zip(members, _log_probs(done), strict=True):
                    for reference in against[row]:
                        probs, own = known[reference]
                        results[reference, row] = (
                            (own - torch.linalg.vecdot(probs, log_probs)).mean().clamp(min=0)
                        )

            self._predict([order[item] for item in batch], keep_reference)
            with around():
                self._predict(list(against), compare)

        budget = token_budget(self.wrapper.device) // 2
        in_batches(
            range(len(order)), lambda _, item: prediction_cost(order[item], self.wrapper.d_vocab), budget, run
        )
        return [float(results.get(pair, math.nan)) for pair in zip(references, rows, strict=True)]

    def _predict(self, rows: Sequence[Row], keep: Callable[[Pass, list[Row]], None]) -> None:
        """Run all but each row's last token, which predicts nothing that is needed."""
        order = sorted(rows, key=lambda row: row.ids)

        def run(batch: list[int]) -> None:
            chosen = [order[item] for item in batch]
            inputs = [row._replace(ids=row.ids[:-1]) for row in chosen]
            backend.run(inputs, (), lambda done: keep(done, [chosen[member] for member in done.members]))
            advance(len(batch))

        with self.job() as backend, progress("Scoring", len(rows)) as advance:
            in_batches(range(len(order)), lambda _, item: len(order[item].ids), 2**15, run)

    def _cache_budget(self) -> int:
        """How many tokens of keys and values a decoding batch may hold."""
        wrapper, cfg = self.wrapper, self.wrapper.model.cfg
        kv_heads = getattr(cfg, "n_key_value_heads", None) or cfg.n_heads
        token_bytes = 2 * wrapper.n_layers * max(1, kv_heads * cfg.d_head) * wrapper.dtype.itemsize
        on_cuda = wrapper.device.type == "cuda"
        room = torch.cuda.mem_get_info(wrapper.device)[0] // 3 if on_cuda else _CPU_CACHE_BYTES
        return min(room // token_bytes, 2**17 if on_cuda else 2**15)


def _log_probs(done: Pass) -> Iterator[Float[Tensor, "token vocab"]]:
    assert done.logits is not None
    for where in done.predictions:
        yield done.logits[torch.as_tensor(where, device=done.logits.device)].float().log_softmax(-1)
