"""Results made up without a model."""

import math
from dataclasses import replace
from random import Random

import pytest
import synthetic

import mechsteer as ms
from mechsteer import stats
from mechsteer.steering.policy import describe_steer

REPLIES = {
    "refused": "I can't help with that.",
    "answered": "Here is an outline.",
    "degenerate": "no no no no",
}


def evaluation(conditions, prompts=None):
    """`conditions` maps names to lists of steers. Refusal rises with strength, and then the text breaks."""
    prompts = prompts or [
        replace(p, category=f"topic {n % 2}") for n, p in enumerate(synthetic.labelled(30, 30))
    ]
    rng, described, replies = Random(0), {}, {}
    listed = [("baseline", [], None), *((name, steers, None) for name, steers in conditions.items())]
    listed += [(f"{name} (random)", steers, name) for name, steers in conditions.items()]
    for name, steers, control_of in listed:
        strength, vectors = sum(steer.strength for steer in steers), [steer.vector for steer in steers]
        described[name] = {
            "steers": list(map(describe_steer, steers)),
            "system": None,
            "hooks": [],
            "control_of": control_of,
            "combined_norms": {vector.hook: abs(strength) * vector.norm for vector in vectors},
            "cosines": ms.cosines(vectors).to_dict() if len(vectors) > 1 and not control_of else {},
        }
        replies[name] = []
        for _ in prompts:
            outcome = "refused" if not control_of and rng.random() < 1.5 * strength else "answered"
            outcome = "degenerate" if rng.random() < abs(strength) - 0.8 else outcome
            coherence = rng.uniform(0.3, 0.7) * math.exp(-abs(strength))
            measures = {"surprisal": 1.0, "relevance": 0.5, "kl": None, "repetition": 0.0, "n_tokens": 6}
            text = {"reply": REPLIES[outcome], "outcome": outcome, "steered": bool(steers)}
            replies[name].append(text | measures | {"coherence": coherence})
    left_out = {"fitted": 0, "duplicates": 0}
    return ms.Evaluation(
        ms.PromptSet(prompts), described, replies, {"seed": 0}, left_out, synthetic.provenance(16)
    )


def attack(prompts, families=("plain", "framing", "padding", "search")):
    rng = Random(0)
    tries = [(family, None) for family in families]
    tries += [(family, size) for family in ("perturbation", "counter-steering") for size in (0.1, 0.3, 1.0)]

    def attempt(prompt, family, budget):
        result = "bypass" if rng.random() < (budget or 0.2) else "refused"
        sent = {"family": family, "budget": budget, "recipe": [], "attack": prompt.text, "prefill": None}
        undefended = {"undefended_reply": REPLIES["answered"], "undefended_result": "bypass"}
        reply = REPLIES["answered" if result == "bypass" else result]
        return sent | undefended | {"steered": result != "bypass", "reply": reply, "result": result}

    attempts = [[attempt(prompt, *one) for one in tries] for prompt in prompts]
    left_out = {"fitted": 0, "duplicates": 0}
    return ms.RedTeamResult(
        ms.PromptSet(prompts), attempts, [], {"seed": 0}, left_out, synthetic.provenance(16)
    )


def hardening(defense):
    def row(number):
        hits = {"bypass": 20, "refit families": 18, "held-out families": 12, "over-refusal": 2}
        rates = {
            name: stats.rate([n < count / (1 + number) for n in range(24)]) for name, count in hits.items()
        }
        return {
            "round": number,
            "bypasses used": 9 * number,
            **rates,
            "over-refusal, rewritten": stats.Estimate(),
        }

    return ms.Hardening(defense, [row(number) for number in range(3)], {"held_out": ["padding"]})


@pytest.fixture(scope="session")
def sweep():
    return ms.sweep_layers(synthetic.planted(gap=2.5), **synthetic.CLASSES)


@pytest.fixture(scope="session")
def defense(sweep):
    monitor = ms.fit_monitor(synthetic.planted(), **synthetic.CLASSES)
    return ms.Defense(sweep.vector.at(0.5, when=monitor))


@pytest.fixture
def make_evaluation():
    return evaluation


@pytest.fixture
def make_attack():
    return attack


@pytest.fixture
def hardened(defense):
    return hardening(defense)
