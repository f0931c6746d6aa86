"""The whole job on the starter set, small enough for a laptop."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import mechsteer as ms
from mechsteer import storage
from mechsteer.defense.gating import monitor_layers
from mechsteer.display import Tabular

_PROMPTS = 1600
_STEERED = 10  # test prompts of each label
_DEFENDED = 40
_TOKENS = 28
_OUTPUTS = ("report.html", "defense.safetensors", "layers.png", "projections.png", "tradeoff.png")


def run_demo(model_name: str, out: Path, overwrite: bool, show: Callable[[Tabular], None]) -> None:
    for name in () if overwrite else _OUTPUTS:
        storage.require_free(out / name)
    model, prompts = ms.load_model(model_name), ms.starter_prompts().sample(_PROMPTS)
    train, _, test = prompts.split()

    def held_out(n: int) -> ms.PromptSet:
        return test.filter(label="attack").sample(n) + test.filter(label="benign").sample(n)

    with tempfile.TemporaryDirectory() as folder:
        _announce("1/3 Finding the direction that separates attack requests from benign ones")
        traces = ms.ActivationLogger(model, layers=monitor_layers(model.cfg.n_layers)).record(
            prompts, to=folder
        )
        sweep = ms.sweep_layers(traces, positive="attack", negative="benign")
        show(sweep)

        _announce("2/3 Steering with it, and with a direction from refusals, in both signs")
        [refusal] = ms.build_refusal_vectors(model, train.sample(48), layers=[model.cfg.n_layers // 2])
        conditions = {f"attack {strength:+g}": sweep.vector.at(strength) for strength in (-2, 2)}
        conditions |= {f"refusal {strength:+g}": refusal.at(strength) for strength in (-0.5, 0.5, 2.5)}
        steered = ms.evaluate(model, held_out(_STEERED), conditions, max_new_tokens=_TOKENS)
        show(steered)

        _announce("3/3 Building a defense that refuses only what a monitor flags")
        defense = ms.build_defense(model, prompts, traces=folder)
    defended = ms.evaluate(
        model, held_out(_DEFENDED), {"defense": defense}, max_new_tokens=_TOKENS, controls=False
    )
    show(defended)

    ms.write_report(out / "report.html", sweep, steered, defense, defended, overwrite=overwrite)
    defense.save(out / "defense.safetensors", overwrite=overwrite)
    ms.plot_layers(sweep).savefig(out / "layers.png")
    ms.plot_projections(sweep).savefig(out / "projections.png")
    ms.plot_tradeoff(steered).savefig(out / "tradeoff.png")
    _announce(f"Open {out / 'report.html'} to read the replies. The plots and the defense are beside it.")


def _announce(step: str) -> None:
    print(f"\n{step}", file=sys.stderr)
