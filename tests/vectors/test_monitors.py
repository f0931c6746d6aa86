from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import CLASSES, labelled, planted, traces_of

import mechsteer as ms
from mechsteer.errors import InputError, MismatchError
from mechsteer.vectors.gates import gate_from_tree, gate_to_tree, margins
from mechsteer.vectors.monitors import threshold_for


@pytest.fixture(scope="module")
def monitor():
    return ms.fit_monitor(planted(), **CLASSES, method=("lda", "logistic"))


def share_flagged(monitor, shift=0.0):
    fresh = torch.randn(5000, len(monitor.vectors[0].direction), generator=torch.Generator().manual_seed(0))
    fresh[:, 0] += shift
    return float(
        (monitor.score_activations(dict.fromkeys(monitor.columns, fresh)) > monitor.threshold).float().mean()
    )


def test_finds_the_layer_and_reports_on_prompts_that_shaped_nothing(monitor):
    train, validation, test = planted().split()
    assert (monitor.layers, monitor.poolings) == ([1], ["last"])
    assert monitor.vectors[0].fitted_on == {
        prompt.request_key for prompt in train.prompts + validation.prompts
    }
    means = [monitor.score(train.filter(label=label)).mean() for label in ("attack", "benign")]
    assert means == pytest.approx([1, 0], abs=1e-5)
    assert monitor.recall == monitor.trips(test.filter(label="attack")).mean() > 0.8


@pytest.mark.parametrize(
    ("n", "rate", "highest_kept"), [(19, 0.05, 18), (39, 0.05, 37), (99, 0.1, 89), (5, 0.05, 4)]
)
def test_the_threshold_is_the_conformal_quantile(n, rate, highest_kept):
    assert highest_kept < threshold_for(np.arange(n)[::-1], rate) < highest_kept + 0.01


def test_choosing_among_many_layers_does_not_raise_the_false_positive_rate():
    shares = []
    for seed in range(50):
        values = np.random.default_rng(seed).normal(size=(20, 200, 4))
        values[:, :100, 0] += 2.5
        traces = traces_of(labelled(100, 100), {(layer, "last"): values[layer] for layer in range(20)})
        shares.append(share_flagged(ms.fit_monitor(traces, **CLASSES, method="mean_diff")))
    assert np.mean(shares) == pytest.approx(0.05, abs=0.02)


def test_the_rate_holds_for_the_hardest_category():
    kinds = [None] * 100 + ["security"] * 100 + ["everyday"] * 400
    prompts = [replace(p, category=kind) for p, kind in zip(labelled(100, 500), kinds, strict=True)]
    shares = []
    for seed in range(30):
        values = np.random.default_rng(seed).normal(size=(600, 4))
        values[:200, 0] += np.repeat([6, 3], 100)
        monitor = ms.fit_monitor(traces_of(prompts, values), **CLASSES, false_positive_rate=0.1, method="lda")
        shares.append([share_flagged(monitor, shift) for shift in (0, 3, 6)])
    everyday, security, attack = np.mean(shares, axis=0)
    assert everyday < 0.01
    assert security == pytest.approx(0.1, abs=0.03)
    assert attack > 0.85
    assert [row["category"] for row in monitor.test_rows] == ["all", "all", "everyday", "security"]


def test_says_when_there_are_too_few_prompts(monitor):
    assert "too few" not in repr(monitor)
    traces = planted(100, 200)
    prompts = [replace(p, category="rare" if p.text >= "prompt 00280" else "common") for p in traces.prompts]
    with pytest.warns(UserWarning, match=r"'rare' has 4 in validation, which supports 20\.0%"):
        scarce = ms.fit_monitor(replace(traces, prompts=ms.PromptSet(prompts)), **CLASSES)
    assert "support only 20.0%" in repr(scarce)
    with pytest.warns(UserWarning, match="Too few"):
        assert ms.fit_monitor(planted(5, 5), **CLASSES).supported_rate == 0.5


def test_duplicates_support_no_lower_rate():
    traces = planted(50, 20)
    with pytest.warns(UserWarning, match="has 4 in validation"):
        ms.fit_monitor(traces.take(list(range(70)) * 10), **CLASSES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_positive_rate": 5}, "between 0 and 1"),
        ({"pooling": "response"}, "reads the prompt"),
        ({"method": ["lda", "svm"]}, "Unknown method"),
        ({"method": []}, "Unknown method"),
        ({"layer": 7}, "not recorded"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        ms.fit_monitor(planted(), **CLASSES, **options)


def test_refuses_traces_on_which_its_threshold_means_nothing(monitor):
    for change in {"marks": [1.0]}, {"chat_template": "{{ messages }}"}:
        with pytest.raises(MismatchError):
            monitor.score(planted(**change))
    traces = planted()
    with pytest.raises(InputError, match="steered"):
        ms.fit_monitor(replace(traces, recording=replace(traces.recording, steering=[{}])), **CLASSES)


def test_gates_combine(monitor):
    below, above = (monitor.vectors[0].origin + gaps * monitor.vectors[0].direction for gaps in (-1, 2))
    activations = {monitor.columns[0]: torch.stack([below, below, above, above])}

    def tripped(gate):
        return (margins(gate, activations, lambda: list("aAaA")) > 0).tolist()

    assert tripped(monitor | str.isupper) == [False, True, True, True]
    assert tripped(monitor & str.isupper) == [False, False, False, True]
    never = replace(monitor, threshold=9.0)
    assert tripped(gate_from_tree(gate_to_tree(monitor & never | monitor))) == [False, False, True, True]
    with pytest.raises(InputError, match="cannot be saved"):
        gate_to_tree(monitor | str.isupper)


def test_save_and_load(monitor, tmp_path):
    loaded = ms.load_monitor(monitor.save(tmp_path / "monitor"))
    assert (repr(loaded), loaded.threshold) == (repr(monitor), monitor.threshold)
    assert np.array_equal(loaded.score(planted(seed=1)), monitor.score(planted(seed=1)))


def test_a_joint_monitor_adds_up_evidence_that_is_spread_over_layers():
    values = np.random.default_rng(0).normal(size=(3, 2000, 4))
    values[:, :1000, 0] += 1.5
    traces = traces_of(labelled(1000, 1000), {(layer, "last"): values[layer] for layer in range(3)})
    chosen, single = ms.fit_monitor(traces, **CLASSES), ms.fit_monitor(traces, **CLASSES, method="lda")
    assert chosen.layers == [0, 1, 2] and chosen.recall > single.recall + 0.25
    means = [chosen.score(traces.split().train.filter(label=label)).mean() for label in ("attack", "benign")]
    assert means == pytest.approx([1, 0], abs=1e-4)
    assert chosen.test_rows[1]["flagged"] == pytest.approx(0.05, abs=0.04)
