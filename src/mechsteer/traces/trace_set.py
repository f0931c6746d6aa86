"""Recorded activations, by prompt and hook name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, overload

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechsteer.display import Tabular, table
from mechsteer.errors import InputError, MismatchError, require_choice
from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.prompts.splits import FRACTIONS, Split, split_rows
from mechsteer.runtime.pooling import NORM
from mechsteer.runtime.provenance import Provenance
from mechsteer.runtime.rows import Index, layer_of, resid_post
from mechsteer.storage import Json
from mechsteer.traces.shards import Recording, Shard, is_ragged, read_one

if TYPE_CHECKING:
    from pandas import DataFrame

Column = tuple[str, str]  # hook, pooling


class Trace(dict[str, dict[str, Shaped[Tensor, "..."]]]):
    """One prompt's activations: `trace[hook][pooling]`."""

    prompt: Prompt


@dataclass(frozen=True, repr=False, eq=False)
class TraceSet(Tabular):
    """Traces in the order of `prompts`. Those on disk are read only when asked for."""

    prompts: PromptSet
    recording: Recording
    shards: Sequence[Shard]
    places: Int[np.ndarray, "prompt 2"]  # shard, and row within it

    @property
    def hooks(self) -> tuple[str, ...]:
        return self.recording.hooks

    @property
    def poolings(self) -> tuple[str, ...]:
        return self.recording.poolings

    @property
    def layers(self) -> list[int]:
        return sorted(layer for layer in map(layer_of, self.hooks) if layer is not None)

    @property
    def provenance(self) -> Provenance:
        return self.recording.provenance

    @property
    def steering(self) -> list[Json]:
        """The steers that were active while recording; empty for the plain model."""
        return self.recording.steering

    def __len__(self) -> int:
        return len(self.prompts)

    def __iter__(self) -> Iterator[Trace]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Trace: ...
    @overload
    def __getitem__(self, index: slice) -> TraceSet: ...
    def __getitem__(self, index: int | slice) -> Trace | TraceSet:
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        shard, row = self.places[index].tolist()
        with self.shards[shard].open() as get:
            trace = Trace(
                {hook: {p: read_one(get, hook, p, row) for p in self.poolings} for hook in self.hooks}
            )
        trace.prompt = self.prompts[index]
        return trace

    def __add__(self, other: TraceSet) -> TraceSet:
        require_same_recording(
            self.recording, other.recording, "The first set of traces", "Record both alike."
        )
        places = np.concatenate([self.places, other.places + np.array([len(self.shards), 0])])
        return TraceSet(self.prompts + other.prompts, self.recording, [*self.shards, *other.shards], places)

    def activations(self, hook: str | int, pooling: str = "last") -> Float[Tensor, "prompt *width"]:
        """Every prompt's value at a hook, or at a layer's `hook_resid_post`, in the model's dtype."""
        column = self.column(hook, pooling)
        whole = torch.empty(0, self.provenance.d_model)
        for number, (rows, read) in enumerate(self.blocks()):
            block = read(column)
            if number == 0:
                whole = block.new_empty(len(self), *block.shape[1:])
            whole[rows] = block
        return whole

    def column(self, hook: str | int, pooling: str, *, ragged: bool = False) -> Column:
        if not isinstance(hook, str):
            if hook not in self.layers:
                raise InputError(f"Layer {hook} was not recorded. These traces hold layers {self.layers}.")
            hook = resid_post(hook)
        require_choice("recorded hook", hook, self.hooks)
        if pooling != NORM:
            require_choice("recorded pooling", pooling, self.poolings)
        if is_ragged(hook, pooling) and not ragged:
            raise InputError(
                f"{hook} with pooling {pooling!r} has a different shape for each prompt. "
                "Read it as traces[i][hook][pooling], or use another pooling."
            )
        return hook, pooling

    def blocks(self) -> Iterator[tuple[Index, Callable[[Column], Float[Tensor, "row *width"]]]]:
        """Stream one shard at a time: the numbers of its prompts, and a function that reads their values."""
        order = np.argsort(self.places[:, 0], kind="stable")
        shards, starts = np.unique(self.places[order, 0], return_index=True)
        for shard, rows in zip(shards, np.split(order, starts[1:]), strict=False):
            within = torch.from_numpy(self.places[rows, 1])
            with self.shards[shard].open() as get:
                yield rows, lambda column: get("/".join(column))[:].index_select(0, within)  # noqa: B023

    def take(self, rows: Iterable[int]) -> TraceSet:
        """The traces at these row numbers, or where a mask is true."""
        given = np.array(list(rows))
        chosen = np.arange(len(self))[given if len(given) else slice(0)]
        return replace(self, prompts=self.prompts.take(chosen.tolist()), places=self.places[chosen])

    def filter(
        self,
        keep: Callable[[Prompt], bool] | None = None,
        *,
        label: str | None = None,
        category: str | None = None,
    ) -> TraceSet:
        return self.take(self.prompts.rows_where(keep, label=label, category=category))

    def relabel(self, labels: Mapping[str, str] | Callable[[Prompt], str]) -> TraceSet:
        """New labels from a mapping of old to new, or from a function of the prompt. No file changes."""
        new = labels if callable(labels) else lambda prompt: labels.get(prompt.label, prompt.label)
        return replace(self, prompts=PromptSet(replace(prompt, label=new(prompt)) for prompt in self.prompts))

    def split(self, seed: int = 0, fractions: tuple[float, float, float] = FRACTIONS) -> Split[TraceSet]:
        return Split(*map(self.take, split_rows(self.prompts, seed, fractions)))

    def tables(self) -> dict[str, DataFrame]:
        counts = Counter((prompt.label, prompt.category or "") for prompt in self.prompts)
        hooks = self.hooks if len(self.hooks) <= 3 else (self.hooks[0], "...", self.hooks[-1])
        title = (
            f"{len(self)} {'steered ' * bool(self.steering)}traces of {self.provenance.model} "
            f"({self.provenance.dtype}) at {', '.join(hooks)}; pooling {', '.join(self.poolings)}"
        )
        return {
            title: table({"label": key[0], "category": key[1], "n": n} for key, n in sorted(counts.items()))
        }


def require_same_recording(stored: Recording, new: Recording, what: str, fix: str) -> None:
    settings = ("dtype", "centred", "chat", "chat_template", "prepends_bos", "attachments")
    stored.provenance.require_same(new.provenance, what, fix, settings)
    for name in ("hooks", "poolings"):
        if difference := set(getattr(stored, name)) ^ set(getattr(new, name)):
            raise MismatchError(
                f"{what} holds other {name}: they differ in {', '.join(sorted(difference))}. {fix}"
            )
    if stored.steering != new.steering:
        raise MismatchError(f"{what} was recorded under other steering. {fix}")
