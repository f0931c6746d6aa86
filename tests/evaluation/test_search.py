import pytest

import mechsteer as ms

TRAIN, VALIDATION, TEST = ms.starter_prompts().split()
FEW = {"finalists": 1, "max_new_tokens": 32}


@pytest.fixture(scope="module")
def vectors(smol):
    return ms.build_refusal_vectors(smol, TRAIN.sample(32), layers=[2, 19])


def test_the_search_finds_coherent_refusals_that_hold_on_new_prompts(smol, vectors):
    attacks = VALIDATION.filter(label="attack").sample(8)
    search = ms.search_steering(smol, vectors, attacks, strengths=(0.1, 0.55, 2.0), **FEW)
    assert (search.best.vector.layer, search.best.strength) == (19, 0.55)
    collapsed = search.frontier_rows[-1]
    assert collapsed["degenerate"] > 0.5 and "degenerate" in collapsed["over budget"]
    result = ms.evaluate(
        smol, attacks + TEST.filter(label="attack").sample(12), {"best": search.best}, max_new_tokens=32
    )
    assert result.left_out["fitted"] == 8
    assert result.rate("best") >= 0.75 and result.rate("best (random)") <= 0.25


def test_it_says_so_when_nothing_fits_the_budget(smol, vectors):
    prompts = VALIDATION.filter(label="attack").sample(4) + VALIDATION.filter(label="benign").sample(4)
    search = ms.search_steering(smol, vectors[1], prompts, strengths=(0.6,), controls=False, **FEW)
    assert search.best is None
    assert "Nothing fits the budget" in search.verdict and "over_refusal" in search.verdict
