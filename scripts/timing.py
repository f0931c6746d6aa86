"""Shared by the benchmarks: contenders take turns in one process, and the median counts."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mechsteer as ms

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("prompts", help="a prompt file, such as cysecbench.csv")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def sample(options: argparse.Namespace, n: int) -> ms.PromptSet:
    return ms.load_prompts(options.prompts, label="attack").distinct().sample(n, seed=options.seed)


def plain_model(name: str, options: argparse.Namespace) -> tuple[Any, Any]:
    """The Hugging Face model that the peers use, and its tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, options.dtype))
    return model.to(options.device).eval(), tokenizer


def rendered(tokenizer: Any, texts: list[str], chat: bool) -> list[str]:
    if not chat:
        return texts
    turns = ([{"role": "user", "content": text}] for text in texts)
    return [tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True) for turn in turns]


def race(contenders: dict[str, Callable[[], object]], repeats: int) -> None:
    """Print each contender's seconds, and how many times faster than the first it is."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            with torch.no_grad():
                run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    reference = statistics.median(next(iter(seconds.values())))
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:36} {median:7.2f} s ({min(times):.2f}-{max(times):.2f}) {reference / median:6.2f}x")
