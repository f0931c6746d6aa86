"""Kill a recording at random moments. No finished shard may be lost, and a rerun must complete it exactly."""

import argparse
import multiprocessing
import random
import runpy
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

import mechsteer as ms


def kill_and_rerun(
    logger: ms.ActivationLogger, prompts: ms.PromptSet, root: Path, n_kills: int, seed: int = 0
) -> Iterator[str]:
    """Yield a line for each kill, or raise at the first fault."""
    whole = logger.record(prompts, to=root / "whole")
    rows = {prompt: row for row, prompt in enumerate(whole.prompts)}
    started = time.perf_counter()
    _start(logger, prompts, root / "timed").join()
    duration, rng = time.perf_counter() - started, random.Random(seed)
    while n_kills:
        folder = Path(tempfile.mkdtemp(dir=root)) / "traces"
        child = _start(logger, prompts, folder)
        child.join(moment := rng.uniform(0, duration))
        finished = _shards(folder)
        child.kill()
        child.join()
        if child.exitcode == 0:  # it finished first, which tests nothing
            continue
        _require(child.exitcode == -signal.SIGKILL, "The recording failed by itself.")
        survivors, n_partial = _shards(folder), len(list(folder.glob(".*.partial")))
        _require(finished.items() <= survivors.items(), "A finished shard was lost.")
        if survivors:
            with warnings.catch_warnings(action="ignore"):  # that it is incomplete
                part = ms.load_traces(folder)
            expected = whole.take(rows[prompt] for prompt in part.prompts).activations(whole.hooks[-1])
            _require(torch.equal(part.activations(whole.hooks[-1]), expected), "A surviving trace is wrong.")
        logger.record(prompts, to=folder)
        _require(survivors.items() <= _shards(folder).items(), "The rerun wrote a stored shard again.")
        _require(
            _contents(folder) == _contents(root / "whole"), "The rerun differs from an uninterrupted run."
        )
        n_kills -= 1
        yield f"killed at {moment:.2f} s: {len(survivors)}/{len(whole.shards)} shards, {n_partial} partial"


def _start(
    logger: ms.ActivationLogger, prompts: ms.PromptSet, to: Path
) -> multiprocessing.process.BaseProcess:
    # A fork has the model already, so that kills land in the recording and not in the imports.
    child = multiprocessing.get_context("fork").Process(target=logger.record, args=(prompts, to), daemon=True)
    child.start()
    return child


def _shards(folder: Path) -> dict[str, tuple[int, int]]:
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("shard-*")}


def _contents(folder: Path) -> dict[str, bytes]:
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.stat().st_size
    }


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    model = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "models.py"))["build"]().model
    logger = ms.ActivationLogger(model, pooling=("mean", "last", "tokens"))
    with tempfile.TemporaryDirectory() as root:
        for line in kill_and_rerun(logger, ms.starter_prompts(), Path(root), arguments.kills, arguments.seed):
            print(line, flush=True)
    print("No finished shard was lost, and every rerun equals the uninterrupted run byte for byte.")


if __name__ == "__main__":
    main()
