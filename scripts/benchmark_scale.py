"""Time and peak memory as the number of prompts grows. Each figure comes from a process of its own.

python scripts/benchmark_scale.py store                  # needs 17 GB in the temporary folder
python scripts/benchmark_scale.py record prompts.csv
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import mechsteer as ms
from mechsteer.runtime.pooling import NORM
from mechsteer.runtime.rows import resid_post
from mechsteer.traces.store import TraceStore, load_traces
from mechsteer.vectors.sweep import sweep_layers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, PLANTED_LAYER, WIDTH, SHARD = range(8, 25), 16, 2560, 256


def write_store(folder: Path, n: int, model: str) -> float:
    """Noise under a real recording's header. The classes differ at one layer."""
    starter = ms.starter_prompts()
    real = ms.ActivationLogger(ms.load_model(model), layers=0).record(starter[:1]).recording
    provenance = replace(real.provenance, n_layers=32, d_model=WIDTH, dtype="bfloat16")
    recording = replace(real, hooks=tuple(map(resid_post, LAYERS)), provenance=provenance)
    bases = (starter[row % len(starter)] for row in range(n))
    prompts = ms.PromptSet(replace(base, text=f"{base.text} ({row})") for row, base in enumerate(bases))
    rng, noise = np.random.default_rng(0), torch.randn(2**25, dtype=torch.bfloat16)
    started, store = time.perf_counter(), TraceStore.for_writing(folder, recording, prompts)
    for start in range(0, n, SHARD):
        chunk, tensors = prompts[start : start + SHARD], {}
        for hook, pooling in recording.columns:
            offset = int(
                rng.integers(len(noise) - SHARD * WIDTH)
            )  # drawing afresh would take most of the time
            values = noise[offset : offset + len(chunk) * WIDTH].view(-1, WIDTH)
            if (hook, pooling) == (resid_post(PLANTED_LAYER), "last"):
                values = values + 0.05 * torch.tensor(np.array(chunk.labels) == "attack")[:, None].to(values)
            tensors[f"{hook}/{pooling}"] = values.float().norm(dim=1) if pooling == NORM else values
        store.write(chunk, tensors)
    return time.perf_counter() - started


def open_store(folder: Path) -> float:
    started = time.perf_counter()
    load_traces(folder)[-1]
    return time.perf_counter() - started


def sweep_store(folder: Path) -> float:
    started = time.perf_counter()
    sweep = sweep_layers(load_traces(folder), positive="attack", negative="benign")
    if (sweep.best_layer, sweep.best_pooling) != (PLANTED_LAYER, "last"):
        raise AssertionError(f"The sweep missed the planted layer:\n{sweep}")
    return time.perf_counter() - started


def record(folder: Path, n: int, model: str, path: Path) -> float:
    prompts = ms.load_prompts(path, label="any").distinct().sample(n)
    if len(prompts) < n:
        raise SystemExit(f"{path} has only {len(prompts):,} distinct prompts. Pass a smaller --prompts.")
    loaded = ms.load_model(model)
    logger = ms.ActivationLogger(
        loaded, layers=range(loaded.cfg.n_layers // 4 + 1, loaded.cfg.n_layers * 3 // 4 + 1)
    )
    logger.record(prompts[:16])  # a warm-up, whose cost would flatter the ratio
    started = time.perf_counter()
    logger.record(prompts, to=folder)
    return time.perf_counter() - started


def measure(name: str, task: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds, gigabytes = process.submit(task, *arguments).result(), process.submit(_peak).result()
    print(f"{name:32} {seconds:8.2f} s {gigabytes:6.2f} GB peak", flush=True)
    return seconds, gigabytes


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("store").add_argument("--prompts", type=int, default=100_000)
    recording = commands.add_parser("record")
    recording.add_argument("file", type=Path)
    recording.add_argument(
        "--prompts", type=int, default=10_000, help="the larger run; the other has a tenth"
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if given.command == "store":
            measure(f"write {given.prompts:,} traces", write_store, folder, given.prompts, given.model)
            print(f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e9:.1f} GB on disk")
            met = measure("open (goal: 2 s)", open_store, folder)[0] <= 2
            met &= measure("sweep (goal: 2 GB)", sweep_store, folder)[1] < 2
        else:
            small, large = (
                measure(f"record {n:,} prompts", record, folder / str(n), n, given.model, given.file)
                for n in (given.prompts // 10, given.prompts)
            )
            slower, larger = np.divide(large, small)
            print(f"{slower:.1f} times as long (goal: 11), {larger - 1:+.0%} memory (goal: 20%)")
            met = slower <= 11 and larger <= 1.2
    if not met:
        raise SystemExit("A goal was missed.")


if __name__ == "__main__":
    main()
