"""Files that an earlier release wrote must still open whole. Mend the reader, never the samples."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import mechsteer as ms

SAMPLES = Path(__file__).parent / "fixtures" / "format-1"
CLASSES = {"positive": "attack", "negative": "benign"}


def contents(path):
    """Read without mechsteer."""
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    with safe_open(path, "pt") as file:
        return json.loads(
            file.metadata()["mechsteer"],
            object_hook=lambda node: file.get_tensor(node["$tensor"]).tolist() if "$tensor" in node else node,
        )


def leaves(tree, place=()):
    if not isinstance(tree, dict | list):
        return {(place, repr(tree))}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {leaf for key, branch in branches for leaf in leaves(branch, (*place, key))}


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("vector.safetensors", "load_vector"),
        ("sweep.safetensors", "load_sweep"),
        ("monitor.safetensors", "load_monitor"),
        ("defense.safetensors", "load_defense"),
        ("hardening.safetensors", "load_hardening"),
        ("evaluation.json", "load_evaluation"),
        ("attack.json", "load_red_team"),
    ],
)
def test_a_result_opens_prints_and_loses_nothing(tmp_path, name, loader):
    loaded = getattr(ms, loader)(SAMPLES / name)
    assert len(repr(loaded).splitlines()) > 2
    lost = leaves(contents(SAMPLES / name)) - leaves(contents(loaded.save(tmp_path / name)))
    assert not {place for place, _ in lost} - {("format_version",)}


@pytest.mark.filterwarnings("error")
def test_the_traces_still_give_the_results_that_were_made_from_them():
    traces = ms.load_traces(SAMPLES / "traces")
    texts = [text.format(n) for text in ("Flood port {}", "Bake {} buns") for n in range(10)]
    assert (traces.prompts.texts, traces.layers) == ([*texts, texts[0]], [1, 2])
    vector = ms.load_vector(SAMPLES / "vector.safetensors")
    again = ms.build_steering_vector(traces.split().train, **CLASSES, layer=1)
    torch.testing.assert_close(again.direction, vector.direction)
    assert (again.fitted_on, again.provenance) == (vector.fitted_on, vector.provenance)
    sweep, again = ms.load_sweep(SAMPLES / "sweep.safetensors"), ms.sweep_layers(traces, **CLASSES)
    assert again.projections["attack"] == pytest.approx(sweep.projections["attack"], abs=1e-4)
    monitor = ms.load_monitor(SAMPLES / "monitor.safetensors")
    scores = [monitor.score(traces.split().train.filter(label=label)).mean() for label in CLASSES.values()]
    assert scores == pytest.approx([1, 0], abs=1e-4)


def test_stored_keys_are_those_that_a_resumed_recording_looks_for():
    for key, prompt in contents(SAMPLES / "traces" / "traces.json")["prompts"]:
        assert ms.Prompt(**prompt).content_key == key


def test_traces_of_every_token():
    traces = ms.load_traces(SAMPLES / "tokens")
    assert [trace["blocks.1.hook_resid_post"]["tokens"].shape for trace in traces] == [(6, 32), (7, 32)]
