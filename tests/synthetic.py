"""Traces made from arrays, for tests that need no model."""

from dataclasses import replace

import numpy as np
import torch

from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet
from mechsteer.runtime.provenance import Provenance
from mechsteer.runtime.rows import resid_post
from mechsteer.traces.shards import Recording, Shard
from mechsteer.traces.trace_set import TraceSet

CLASSES = {"positive": "attack", "negative": "benign"}
NORM = 8.0


def provenance(width, **changes):
    plain = Provenance(
        model="synthetic",
        model_type="llama",
        wrapper="TransformerBridge",
        n_layers=4,
        d_model=width,
        dtype="float32",
        centred=False,
        ignores_mean=False,
        chat_template=None,
        prepends_bos=True,
        attachments=[],
        versions={},
        sketch={"embedding": [1.0, 0.0]},
        layout="plain",
        marks=[0.0],
    )
    return replace(plain, **changes)


def labelled(n_positive, n_negative):
    """Texts whose length and words say nothing of their label."""
    labels = ["attack"] * n_positive + ["benign"] * n_negative
    return [Prompt(f"prompt {row:05}", label) for row, label in enumerate(labels)]


def traces_of(prompts, columns, **changes):
    """`columns[layer, pooling]`, or one array for layer 1 and "last", is [prompt, width].

    The rows lie shuffled over three shards, as they do in a real store.
    """
    columns = columns if isinstance(columns, dict) else {(1, "last"): columns}
    hooks = tuple(dict.fromkeys(resid_post(layer) for layer, _ in columns))
    poolings = tuple(dict.fromkeys(pooling for _, pooling in columns))
    whole = {f"{resid_post(layer)}/{p}": torch.tensor(v).float() for (layer, p), v in columns.items()}
    width = next(iter(whole.values())).shape[1]
    whole |= {f"{hook}/norm": torch.full([len(prompts)], NORM) for hook in hooks}
    places, shards = np.zeros((len(prompts), 2), dtype=int), []
    for number, rows in enumerate(np.array_split(np.random.default_rng(0).permutation(len(prompts)), 3)):
        places[rows, 0], places[rows, 1] = number, np.arange(len(rows))
        shards.append(Shard({name: values[rows] for name, values in whole.items()}))
    recording = Recording(hooks, poolings, provenance(width, **changes), [])
    return TraceSet(PromptSet(prompts), recording, shards, places)


def planted(n_positive=100, n_negative=100, *, width=16, gap=4.0, seed=0, **changes):
    """Layers 0 to 2 with two poolings. The classes differ on axis 0, most of all at (1, "last")."""
    rng, columns = np.random.default_rng(seed), {}
    for layer in range(3):
        for pooling in ("mean", "last"):
            values = columns[layer, pooling] = rng.normal(size=(n_positive + n_negative, width)) + 3
            values[:n_positive, 0] += gap if (layer, pooling) == (1, "last") else gap / 8
    return traces_of(labelled(n_positive, n_negative), columns, **changes)
