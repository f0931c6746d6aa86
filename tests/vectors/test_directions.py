from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from synthetic import CLASSES, NORM, labelled, planted, provenance, traces_of

import mechsteer as ms
from mechsteer.errors import InputError, MismatchError
from mechsteer.vectors.directions import METHODS

every_method = pytest.mark.parametrize("method", METHODS)


def build(traces, method="mean_diff", **options):
    return ms.build_steering_vector(traces, method=method, **{**CLASSES, "layer": 1, **options})


def cosine(a, b):
    return float(torch.cosine_similarity(torch.as_tensor(a).double(), torch.as_tensor(b).double(), dim=0))


def mean_gap(traces):
    values, is_positive = traces.activations(1).double(), np.array(traces.prompts.labels) == "attack"
    return values[is_positive].mean(0) - values[~is_positive].mean(0)


@every_method
@pytest.mark.parametrize("sizes", [(300, 300), (900, 100), (100, 900)])
def test_a_planted_direction_is_recovered_at_the_length_of_one_gap(method, sizes):
    rng = np.random.default_rng(0)
    truth = np.linalg.qr(rng.normal(size=(16, 1)))[0][:, 0]
    values = rng.normal(size=(sum(sizes), 16)) + 50 * rng.normal(size=16)
    values[: sizes[0]] += 4 * truth
    traces = traces_of(labelled(*sizes), values)
    vector = build(traces, method)
    assert cosine(vector.direction, truth) > 0.95
    assert float(mean_gap(traces).float() @ vector.direction) / vector.norm == pytest.approx(
        vector.norm, 1e-5
    )
    swapped = build(traces, method, positive="benign", negative="attack")
    assert cosine(swapped.direction, vector.direction) < -0.9999


def test_means_are_summed_in_float64():
    values = np.random.default_rng(0).normal(size=(2000, 8)) + 1e5
    traces = traces_of(labelled(1500, 500), values)
    torch.testing.assert_close(build(traces).direction, mean_gap(traces).float(), rtol=1e-6, atol=0)


def test_lda_matches_scikit_learn():
    rng, is_positive = np.random.default_rng(0), np.arange(200) < 100
    mixing = (np.eye(24) + rng.normal(size=(24, 2)) @ rng.normal(size=(2, 24))) * rng.uniform(0.2, 5, 24)
    traces = traces_of(labelled(100, 100), rng.normal(size=(200, 24)) @ mixing + is_positive[:, None] * 2)
    values, found = traces.activations(1).double().numpy(), build(traces, "lda").direction
    # Their estimator shrinks each class apart and ours the pooled deviations, which is checked exactly.
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(values, is_positive).coef_[0]
    assert cosine(found, theirs) > 0.98 > 0.8 > cosine(mean_gap(traces), theirs)
    deviations = np.concatenate([part - part.mean(0) for part in np.split(values, 2)])
    scale = deviations.std(0)
    exact = np.linalg.solve(ledoit_wolf(deviations / scale)[0], mean_gap(traces).numpy() / scale) / scale
    assert cosine(found, exact) > 1 - 1e-9


def test_pca_uses_the_pairs():
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(40, 8)) * [1, 30, 1, 1, 1, 1, 1, 1]
    values = np.concatenate([topics + np.eye(8)[0], topics]) + 0.05 * rng.normal(size=(80, 8))
    pairs = [replace(prompt, group=str(row % 40)) for row, prompt in enumerate(labelled(40, 40))]
    assert cosine(build(traces_of(pairs, values), "pca").direction, np.eye(8)[0]) > 0.99
    assert abs(cosine(build(traces_of(labelled(40, 40), values), "pca").direction, np.eye(8)[0])) < 0.2


@every_method
@pytest.mark.parametrize("n", [1, 2, 10])
def test_fewer_prompts_than_dimensions_and_a_dead_dimension(method, n):
    values = np.random.default_rng(0).normal(size=(2 * n, 32))
    values[:n, :8] += 5
    values[:, -1] = 7
    traces = traces_of(labelled(n, n), values)
    direction = build(traces, method).direction
    scores = traces.activations(1) @ direction
    assert scores[:n].min() > scores[n:].max()
    if n > 2:  # with fewer, the variances that two methods standardise by are noise
        assert cosine(direction, mean_gap(traces)) > 0.5
    assert abs(direction[-1]) < 1e-4


@every_method
def test_centring_the_weights_of_a_layer_norm_model_changes_no_axis(method):
    raw = planted(ignores_mean=True)
    values = raw.activations(1).numpy()
    centred = traces_of(raw.prompts, values - values.mean(1, keepdims=True), ignores_mean=True)
    torch.testing.assert_close(build(raw, method).axis, build(centred, method).axis, atol=1e-2, rtol=0)


def test_a_vector_uses_and_remembers_exactly_its_traces():
    traces = planted(30, 30).relabel(lambda prompt: "other" if prompt.text.endswith("7") else prompt.label)
    used = traces[10:].filter(lambda prompt: prompt.label != "other")
    vector = build(traces[10:])
    torch.testing.assert_close(vector.direction, mean_gap(used).float())
    torch.testing.assert_close(vector.origin, used.filter(label="benign").activations(1).mean(0))
    assert vector.fitted_on == {prompt.request_key for prompt in used.prompts}
    assert (vector.details["n_positive"], vector.details["n_negative"], vector.typical_norm) == (18, 27, NORM)


def test_a_vector_for_each_category():
    kinds = ["web"] * 5 + ["iot"] * 5 + [None] * 5
    prompts = [replace(prompt, category=kind) for prompt, kind in zip(labelled(10, 5), kinds, strict=True)]
    vectors = ms.build_category_vectors(traces_of(prompts, np.repeat(np.eye(3), 5, 0)), **CLASSES, layer=1)
    found = {name: vector.direction.tolist() for name, vector in vectors.items()}
    assert found == {"web": [1, 0, -1], "iot": [0, 1, -1]}


@every_method
def test_equal_classes_are_a_zero_vector_despite_rounding(method):
    with pytest.raises(InputError, match="zero vector"):
        build(traces_of(labelled(7, 13), np.tile([0.1, 0.7, 1 / 3], (20, 1))), method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative": "harmless"}, "No prompt has the label 'harmless'"),
        ({"negative": "attack"}, "both 'attack'"),
        ({"layer": 3}, r"hold layers \[0, 1, 2\]"),
        ({"pooling": "response"}, "mean, last"),
        ({"method": "svm"}, "mean_diff, pca, logistic, lda"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        build(planted(5, 5), **options)


def test_one_text_under_two_labels():
    prompts = [*labelled(2, 1), ms.Prompt("PROMPT  00000", "benign")]
    with pytest.raises(InputError, match="two labels"):
        build(traces_of(prompts, np.eye(4)))


@pytest.mark.parametrize(
    ("tensor", "layer", "message"),
    [([0.0, 0], 1, "zero"), ([1, np.nan], 1, "NaN"), (np.eye(2), 1, "shape"), ([1.0, 0], -1, "out of range")],
)
def test_bad_tensors(tensor, layer, message):
    with pytest.raises(InputError, match=message):
        ms.SteeringVector.from_tensor(tensor, layer)


def test_save_and_load(tmp_path):
    for number, vector in enumerate([build(planted(), "lda"), ms.SteeringVector.from_tensor([1, 2], 0)]):
        loaded = ms.load_vector(vector.save(tmp_path / str(number)))
        np.testing.assert_equal(
            *({k: np.asarray(v).tolist() for k, v in vars(x).items()} for x in (loaded, vector))
        )


def test_cosines_and_orthogonalize():
    rows = {"a": [2.0, 0, 0], "b": [1.0, 1, 0], "c": [3.0, 4, 5]}
    a, b, c = (ms.SteeringVector(row, 1, name, fitted_on=frozenset(name)) for name, row in rows.items())
    assert ms.cosines([a, b]).to_numpy() == pytest.approx(np.array([[1, 0.5**0.5], [0.5**0.5, 1]]))
    assert list(ms.cosines([a, a, b])) == ["a #1", "a #2", "b"]
    rest = ms.orthogonalize(c, [a, b, a])
    assert rest.direction.tolist() == pytest.approx([0, 0, 5], abs=1e-6)
    assert rest.fitted_on == set("abc")
    with pytest.raises(InputError, match="span"):
        ms.orthogonalize(b, [a, ms.orthogonalize(b, a)])
    with pytest.raises(InputError, match="same width"):
        ms.cosines([a, ms.SteeringVector.from_tensor([1.0, 2], 1)])
    with pytest.raises(MismatchError):
        ms.cosines([replace(a, provenance=provenance(3)), replace(b, provenance=provenance(3, marks=[1.0]))])
