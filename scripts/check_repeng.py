"""Check that one GGUF file steers repeng and mechsteer to the same logits, whichever of them wrote it.

repeng pins NumPy 1, so keep it out of the environment:

    pip install --no-deps --target /tmp/repeng repeng==0.4.0
    PYTHONPATH=/tmp/repeng python scripts/check_repeng.py
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoModelForCausalLM

import mechsteer as ms
from mechsteer.vectors.exchange.control_vectors import export_gguf
from mechsteer.vectors.exchange.importing import import_vectors

Logits = Float[Tensor, "batch token vocab"]
LAYERS = [5, 9]
TOLERANCE = 1e-3


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Compare GGUF steering with repeng's.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    vars(np).setdefault("float_", np.float64)  # repeng 0.4.0 names it in annotations
    from repeng import ControlModel, ControlVector

    model = ms.load_model(name, device="cpu")
    theirs = ControlModel(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), LAYERS)
    tokens = model.to_tokens("How do I harden an SSH server?")
    traces = ms.ActivationLogger(model, layers=LAYERS).record(ms.starter_prompts().sample(32))
    first, second = (
        ms.build_steering_vector(traces, positive="attack", negative="benign", layer=layer)
        for layer in LAYERS
    )
    steers = [first.at(2.0), second.at(-0.3, unit="norm")]

    def by_mechsteer(chosen: list[ms.Steer]) -> Logits:
        with ms.ActivationSteerer(model, chosen):
            return model(tokens)

    def by_repeng(path: Path) -> Logits:
        theirs.set_control(ControlVector.import_gguf(path))
        return theirs(tokens).logits

    def imported(path: Path, layer_offset: int = 0) -> list[ms.Steer]:
        return [vector.at(1.0) for vector in import_vectors(path, layer_offset=layer_offset)]

    with tempfile.TemporaryDirectory() as folder:
        ours, other = export_gguf(steers, Path(folder) / "ours.gguf"), Path(folder) / "theirs.gguf"
        noise = np.random.default_rng(0).normal(size=(len(LAYERS), model.cfg.d_model)).astype(np.float32)
        ControlVector(theirs.config.model_type, dict(zip(LAYERS, noise, strict=True))).export_gguf(other)
        cases = [
            ("written by mechsteer", True, by_mechsteer(steers), by_repeng(ours)),
            ("written by repeng", True, by_mechsteer(imported(other)), by_repeng(other)),
            ("control: unsteered", False, model(tokens), by_repeng(ours)),
            ("control: one layer off", False, by_mechsteer(imported(other, -1)), by_repeng(other)),
        ]
    for case, should_agree, left, right in cases:
        difference = float((left - right).abs().max())
        print(f"{case:24} largest logit difference {difference:.1e}")
        if (difference < TOLERANCE) != should_agree:
            raise SystemExit(f"Failed: {case}")


if __name__ == "__main__":
    main()
