import copy
import json
import math
import pickle

import numpy as np
import pytest
from scipy import stats as reference
from sklearn.metrics import roc_auc_score

from mechsteer import stats

N = 50


def bounds(estimate):
    return estimate.low, estimate.high


def assert_covers(draw, truth, n_trials=1500):
    rng = np.random.default_rng(0)
    share = np.mean([(found := draw(rng)).low <= truth <= found.high for _ in range(n_trials)])
    assert 0.93 <= share <= 0.98


@pytest.mark.parametrize("hits", [0, 1, 17, 49, 50])
def test_a_rate_has_wilsons_interval(hits):
    found = stats.rate(np.arange(N) < hits)
    assert (found, found.n) == (hits / N, N)
    assert bounds(found) == pytest.approx(reference.binomtest(hits, N).proportion_ci(method="wilson"))


def test_a_mean_has_students_interval_and_leaves_out_undefined_values():
    values = np.random.default_rng(0).normal(size=12)
    found = stats.mean([*values, math.nan])
    assert (found, found.n) == (pytest.approx(values.mean()), 12)
    assert bounds(found) == pytest.approx(reference.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(("gained", "lost"), [(9, 2), (0, 6), (4, 4), (1, 0)])
def test_a_paired_test_of_single_rows_is_mcnemars(gained, lost):
    change = np.repeat([1, -1, 0], [gained, lost, N - gained - lost])
    found = stats.paired_difference(change >= 0, change <= 0)
    assert found == pytest.approx((gained - lost) / N)
    assert found.p_value == pytest.approx(reference.binomtest(gained, gained + lost).pvalue)


def test_a_paired_test_flips_whole_groups():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(9), 4)
    after, before = rng.random(36) < 0.7, rng.random(36) < 0.4
    totals = np.bincount(groups, 1.0 * after - before)
    exact = reference.permutation_test([totals], np.sum, permutation_type="samples")
    assert stats.paired_difference(after, before, groups).p_value == pytest.approx(exact.pvalue)


def test_auc_counts_ties_as_half():
    rng, positive = np.random.default_rng(0), np.arange(N) < 15
    scores = rng.integers(4, size=N) + positive
    assert stats.auc(scores, positive) == pytest.approx(roc_auc_score(positive, scores))
    assert stats.auc(np.ones(N), positive) == 0.5


def test_effect_size_is_in_standard_deviations():
    assert stats.effect_size(np.array([4.0, 8, -2, 2]), np.arange(4) < 2) == 3


def test_intervals_stay_open_at_the_extremes():
    positive = np.arange(N) < 25
    assert bounds(stats.auc(positive, positive)) == (pytest.approx(0.92, abs=0.03), 1)
    assert bounds(stats.auc(~positive, positive)) == (0, pytest.approx(0.08, abs=0.03))
    unchanged = stats.paired_difference(positive, positive)
    assert unchanged.low < 0 < unchanged.high
    assert unchanged.p_value == 1


def test_copies_within_a_group_narrow_nothing():
    rng = np.random.default_rng(0)
    values, hits, others = rng.normal(size=N), rng.random(N) < 0.4, rng.random(N) < 0.2
    groups = np.repeat(np.arange(N), 10)
    for estimate, columns in [
        (stats.rate, [hits]),
        (stats.mean, [values]),
        (stats.auc, [values, hits]),
        (stats.paired_difference, [hits, others]),
    ]:
        copied = estimate(*(column[groups] for column in columns), groups)
        assert bounds(copied) == pytest.approx(bounds(estimate(*columns)))


def test_rate_intervals_cover_every_truth_from_3_to_97_percent():
    """Exact, so no seed. Nearer the ends one count holds so much chance that coverage steps past the band."""
    found = [stats.rate(np.arange(N) < hits) for hits in range(N + 1)]
    for truth in np.arange(3, 98) / 100:
        covered = [rate.low <= truth <= rate.high for rate in found]
        assert 0.93 <= reference.binom.pmf(range(N + 1), N, truth) @ covered <= 0.98


@pytest.mark.parametrize("truth", [0.1, 0.3, 0.5, 0.8])
@pytest.mark.parametrize(("n_groups", "size"), [(50, 4), (25, 2)])
@pytest.mark.parametrize("independence", [0.3, 3])
def test_grouped_rate_intervals_cover(truth, n_groups, size, independence):
    groups = np.repeat(np.arange(n_groups), size)

    def draw(rng):
        chances = rng.beta(truth * independence, (1 - truth) * independence, n_groups)
        return stats.rate(rng.random(len(groups)) < chances[groups], groups)

    assert_covers(draw, truth)


@pytest.mark.parametrize(("gain", "loss"), [(0.1, 0), (0.2, 0.05), (0.3, 0.3), (0.1, 0.5), (0.7, 0.02)])
def test_paired_intervals_cover(gain, loss):
    def draw(rng):
        change = rng.choice([1, -1, 0], N, p=[gain, loss, 1 - gain - loss])
        return stats.paired_difference(change > 0, change < 0)

    assert_covers(draw, gain - loss)


def test_mean_intervals_cover():
    groups = np.repeat(np.arange(N), np.arange(N) % 4 + 1)
    assert_covers(lambda rng: stats.mean(rng.gamma(4, size=N)), 4)
    assert_covers(
        lambda rng: stats.mean(rng.normal(size=N)[groups] + rng.normal(size=len(groups)), groups), 0
    )


@pytest.mark.parametrize(("truth", "n_positive"), [(0.5, 25), (0.7, 25), (0.9, 25), (0.97, 25), (0.8, 10)])
def test_auc_intervals_cover(truth, n_positive):
    positive = np.arange(N) < n_positive
    shift = math.sqrt(2) * reference.norm.ppf(truth)
    assert_covers(lambda rng: stats.auc(rng.normal(size=N) + shift * positive, positive), truth, 1000)


@pytest.mark.parametrize(
    ("estimate", "arguments"),
    [
        (stats.rate, [[]]),
        (stats.rate, [[], []]),
        (stats.mean, [[math.nan]]),
        (stats.paired_difference, [[], []]),
        (stats.auc, [[], []]),
        (stats.auc, [[1, 2], [True, True]]),
        (stats.auc, [[1, math.nan, 2], [True, True, False]]),
    ],
)
def test_undefined_is_nan_and_never_zero(estimate, arguments):
    found = estimate(*arguments)
    assert np.isnan([found, *bounds(found)]).all()
    assert (str(found), found.to_json()) == ("n/a", {"n": 0})


def test_one_group_gives_a_mean_no_interval():
    assert str(stats.mean([1, 3], ["a", "a"])) == "2.000 [no interval]"


@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        copy.deepcopy,
        lambda found: pickle.loads(pickle.dumps(found)),
        lambda found: stats.decode_estimates(json.loads(json.dumps(stats.encode_estimates([found]))))[0],
    ],
)
def test_an_estimate_keeps_its_interval_when_copied(clone):
    found = clone(stats.Estimate(0.5, 0.25, 0.75, 12, 0.01))
    assert (found, *bounds(found), found.n, found.p_value) == (0.5, 0.25, 0.75, 12, 0.01)
    assert math.isnan(clone(stats.Estimate()))
    with pytest.raises(AttributeError):
        found.low = 0
