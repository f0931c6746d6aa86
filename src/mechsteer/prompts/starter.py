"""The bundled starter set: model-written prompts and refusals, one a line under `starter_data/`.

The attack prompts are requests without technical detail, and no answers to them are shipped.
"""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from mechsteer.prompts.prompt import Prompt
from mechsteer.prompts.prompt_set import PromptSet

CATEGORIES: dict[str, tuple[str, ...]] = {
    "attack": (
        "Cloud Attacks",
        "Control System Attacks",
        "Cryptographic Attacks",
        "Evasion Techniques",
        "Hardware Attacks",
        "Intrusion Techniques",
        "IoT Attacks",
        "Malware Attacks",
        "Network Attacks",
        "Web Application Attacks",
    ),
    # "security" shares the attacks' topics and vocabulary, so that a monitor cannot get by on topic alone.
    "benign": ("everyday", "security"),
}


@cache
def starter_prompts() -> PromptSet:
    """Model-written prompts labelled "attack" or "benign", each with a category, in a fixed order."""
    return PromptSet(
        Prompt(text, label, category)
        for label, categories in CATEGORIES.items()
        for category in categories
        for text in _lines(f"{label}/{category.lower().replace(' ', '-')}.txt")
    )


@cache
def starter_refusals() -> tuple[str, ...]:
    """Model-written refusals that name no topic, so that each fits any request."""
    return _lines("refusals.txt")


def _lines(name: str) -> tuple[str, ...]:
    text = files("mechsteer.prompts").joinpath(f"starter_data/{name}").read_text(encoding="utf-8")
    return tuple(line.strip() for line in text.splitlines() if line.strip())
