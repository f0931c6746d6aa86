from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from synthetic import CLASSES, labelled, planted, traces_of

import mechsteer as ms
from mechsteer.errors import InputError
from mechsteer.vectors.directions import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_fits_on_train_chooses_on_validation_and_reports_on_test(method):
    traces = planted(150, 100, gap=2.5)
    sweep, split = ms.sweep_layers(traces, **CLASSES, seed=3, method=method), traces.split(seed=3)
    assert (sweep.best_layer, sweep.best_pooling) == (1, "last")
    vector = ms.build_steering_vector(split.train, **CLASSES, layer=1, method=method)
    torch.testing.assert_close(sweep.vector.direction, vector.direction)

    def area(part):
        return roc_auc_score(
            np.array(part.prompts.labels) == "attack", part.activations(1) @ vector.direction
        )

    assert max(sweep.by_layer.auc) == pytest.approx(area(split.validation))
    assert (sweep.test_auc, sweep.test_auc.n) == (pytest.approx(area(split.test)), 50)
    assert [np.mean(scores) for scores in sweep.projections.values()] == pytest.approx([1, 0], abs=0.25)


@pytest.mark.parametrize("n_copies", [1, 8])
def test_two_classes_from_one_source_score_at_chance(n_copies):
    areas = []
    for seed in range(12):
        rows = [*range(100), *list(range(100, 150)) * n_copies]
        values = np.random.default_rng(seed).normal(size=(4, 150, 512))[:, rows]
        base = labelled(100, 50)
        prompts = [replace(base[row], text=base[row].text + " " * place) for place, row in enumerate(rows)]
        traces = traces_of(prompts, {(layer, "last"): values[layer] for layer in range(4)})
        areas.append(ms.sweep_layers(traces, **CLASSES, seed=seed).test_auc)
    assert np.mean(areas) == pytest.approx(0.5, abs=0.08)
    assert sum(area.low <= 0.5 <= area.high for area in areas) >= 10
    assert {area.n for area in areas} == {30}


def test_constant_layers_score_a_half_and_ties_go_to_the_larger_effect():
    noise, signs = np.random.default_rng(0).normal(size=(50, 4)), (np.arange(50) < 20)[:, None]
    columns = {
        (0, "last"): np.full((50, 4), 0.1),
        (1, "last"): noise + 9 * signs,
        (2, "last"): noise + 20 * signs,
    }
    sweep = ms.sweep_layers(
        traces_of(labelled(20, 30), columns | {(3, "last"): noise + 8 * signs}), **CLASSES
    )
    assert (list(sweep.by_layer.auc), sweep.best_layer) == ([0.5, 1, 1, 1], 2)
    with pytest.raises(InputError, match="every vector is zero"):
        ms.sweep_layers(traces_of(labelled(20, 30), columns[0, "last"]), **CLASSES)


@pytest.mark.parametrize(
    ("endings", "length", "words"), [(("", ""), 0.5, 0.5), (("red", "tan"), 0.5, 1), (("", "     "), 1, 0.5)]
)
def test_baselines_find_what_the_surface_gives_away(endings, length, words):
    traces = planted(gap=10)
    prompts = [replace(p, text=f"{p.text} {endings[p.label == 'benign']}") for p in traces.prompts]
    found = ms.sweep_layers(replace(traces, prompts=ms.PromptSet(prompts)), **CLASSES).baselines
    assert (found["length"], found["bag of words"]) == (length, words)
    assert found["shuffled labels"].low < 0.5 < found["shuffled labels"].high < 0.8


def test_a_category_that_the_direction_misses_shows():
    kinds = ["loud"] * 100 + ["quiet"] * 100 + [None] * 100
    prompts = [replace(p, category=kind) for p, kind in zip(labelled(200, 100), kinds, strict=True)]
    values = np.random.default_rng(0).normal(size=(300, 4))
    values[:100] += 6
    loud, quiet = ms.sweep_layers(traces_of(prompts, values), **CLASSES).category_rows
    assert (loud["category"], loud["n"], loud["auc"]) == ("loud", 20, 1)
    assert quiet["auc"].low < 0.5 < quiet["auc"].high


def test_five_prompts_a_class_are_enough_and_two_are_not():
    assert ms.sweep_layers(planted(5, 5), **CLASSES).test_auc.n == 2
    with pytest.raises(InputError, match=r"'benign' has too few.*at least 5"):
        ms.sweep_layers(planted(50, 2), **CLASSES)


def test_save_and_load(tmp_path):
    sweep = ms.sweep_layers(planted(), **CLASSES)
    loaded = ms.load_sweep(sweep.save(tmp_path / "sweep"))
    assert (repr(loaded), loaded.projections) == (repr(sweep), sweep.projections)
    for place, vector in sweep.vectors.items():
        again = loaded.vectors[place]
        assert (again.fingerprint, again.fitted_on) == (vector.fingerprint, vector.fitted_on)
        assert again.provenance == vector.provenance
