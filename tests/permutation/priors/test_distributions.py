import math

import mpmath
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse, special
from scipy.sparse import csgraph

import pm_shuffle as pms
from tests.permutation.reference import FALSE_ALARM, all_pairings, log_weights, p_value, weigh
from tests.permutation.small_priors import (
    BY_ROW,
    DENSE,
    DISTANCE,
    IDENTITY,
    LABELS,
    PRIORS,
    N,
    pairings_of,
)


def logp(prior, value):
    return pm.logp(prior, value).eval(mode="FAST_COMPILE")


def draw(prior, count, seed=0):
    batch = pm.distributions.shape_utils.change_dist_size(prior, count)
    return pm.draw(batch, random_seed=seed, mode="FAST_COMPILE")


@pytest.mark.parametrize("name", PRIORS)
def test_logp_and_draws_match_enumeration(name):
    prior, pairings = PRIORS[name][0](), pairings_of(name)
    logs = log_weights(pairings, PRIORS[name][1])
    np.testing.assert_allclose(logp(prior, pairings), special.log_softmax(logs), atol=1e-9)
    assert p_value(draw(prior, 20_000), pairings, logs) > FALSE_ALARM


@given(st.integers(1, 5), st.integers(0, 2**32), st.floats(-3, 3), st.floats(0, 0.7))
def test_any_table_is_normalised(n, seed, gamma, forbidden):
    rng = np.random.default_rng(seed)
    scores = np.where(rng.random((n, n)) < forbidden, -np.inf, rng.normal(size=(n, n)))
    scores[np.arange(n), rng.permutation(n)] = rng.choice([0, 1000, -1000], n)
    pairings = all_pairings(n)
    expected = special.log_softmax(log_weights(pairings, weigh(scores, gamma)))
    found = logp(pms.Permutation.dist(scores, gamma=gamma), pairings)
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize("value", [[0, 0, 1], [0, 1, 3], [-1, 0, 1]])
def test_a_non_permutation_is_impossible(value):
    assert logp(pms.HammingPermutation.dist(3, gamma=1.0), np.array(value)) == -np.inf


@pytest.mark.parametrize(
    ("build", "scores", "at"),
    [
        (lambda g: pms.HammingPermutation.dist(N, gamma=g), IDENTITY, 0.8),
        (lambda g: pms.HammingPermutation.dist(N, gamma=g * BY_ROW), np.diag(BY_ROW), 0.8),
        (lambda g: pms.Permutation.dist(DENSE, gamma=g), DENSE, -0.4),
        (
            lambda g: pms.BandedPermutation.dist(N, 2, scores=[0, -1, -2], gamma=g),
            np.where(DISTANCE <= 2, -DISTANCE, -np.inf),
            0.3,
        ),
    ],
)
def test_the_gradient_in_gamma_is_score_minus_its_mean(build, scores, at):
    gamma, pairings = pt.dscalar(), all_pairings(N)
    totals = log_weights(pairings, scores)
    law = special.softmax(log_weights(pairings, weigh(scores, at)))
    gradient = pytensor.grad(pm.logp(build(gamma), pairings[1]), gamma).eval({gamma: at})
    assert gradient == pytest.approx(totals[1] - law[law > 0] @ totals[law > 0])


@pytest.mark.parametrize(("n", "gamma"), [(30, 2.0), (1000, 6.91), (1000, 6.69), (1000, -1.0)])
def test_large_hamming_normalisers_match_high_precision(n, gamma):
    with mpmath.workdps(80):
        terms = [mpmath.expm1(gamma) ** k / mpmath.factorial(k) for k in range(n + 1)]
        expected = float(n * gamma - mpmath.log(mpmath.factorial(n) * mpmath.fsum(terms)))
    for each in (gamma, np.full(n, gamma)):
        found = logp(pms.HammingPermutation.dist(n, gamma=each), np.arange(n))
        assert found == pytest.approx(expected, abs=1e-7)


def test_long_bands_count_fibonacci_many_pairings():
    found = logp(pms.BandedPermutation.dist(500, 1), np.arange(500))
    assert found == pytest.approx(-float(mpmath.log(mpmath.fib(501))))


def test_a_band_of_width_five_agrees_with_the_sum_over_subsets():
    distance = abs(np.arange(14)[:, None] - np.arange(14))
    table = pms.Permutation.dist(np.where(distance <= 5, -0.3 * distance, -np.inf))
    band = pms.BandedPermutation.dist(14, 5, scores=-0.3 * np.arange(6))
    drawn = draw(band, 5)
    np.testing.assert_allclose(logp(band, drawn), logp(table, drawn))


@given(st.lists(st.integers(1, 400), max_size=4), st.floats(1e-7, 0.99))
def test_the_rate_is_the_expected_share(sizes, rate):
    sizes = np.array([2, *sizes])
    law = pms.mismatch_distribution(blocks=np.repeat(range(len(sizes)), sizes), mismatch_rate=rate)
    assert law @ np.arange(len(law)) == pytest.approx(rate * sizes[sizes > 1].sum(), rel=1e-7)


@pytest.mark.parametrize("rate", [0.002, 0.2])
def test_draws_displace_the_stated_share(rate):
    counts = (draw(pms.HammingPermutation.dist(1000, mismatch_rate=rate), 4000) != range(1000)).sum(
        1
    )
    assert abs(counts.mean() - 1000 * rate) < 4.5 * counts.std() / math.sqrt(4000)


def test_a_rate_for_each_row_is_nearly_kept():
    rates = np.repeat([0.05, 0.5], 500)
    shares = (
        draw(pms.HammingPermutation.dist(1000, mismatch_rate=rates), 500) != range(1000)
    ).mean(0)
    np.testing.assert_allclose([shares[:500].mean(), shares[500:].mean()], [0.05, 0.5], rtol=0.1)


def test_the_tail_rule_bounds_the_tail():
    law = pms.mismatch_distribution(1000, gamma=pms.gamma_for_tail(1000, 10, 0.05))
    assert 0 < law[10:].sum() < 0.05


@pytest.mark.slow
def test_approximate_draws_agree_with_exact_ones():
    """A soft Hamming table of 40 rows has no exact route, but its law is known."""
    table = pms.Permutation.dist(sparse.eye_array(40), gamma=3.0, outside=0)
    counts = (draw(table, 1000) != range(40)).sum(axis=1)
    mean = pms.mismatch_distribution(40, gamma=3.0) @ np.arange(41)
    assert abs(counts.mean() - mean) < 4.5 * counts.std() / math.sqrt(1000)


@pytest.mark.parametrize(
    "blocks",
    [
        list("cabacd"),
        pd.Categorical(list("cabacd"), categories=list("zdcba")),
        pd.Series(list("cabacd"), index=range(10, 4, -1)),
        pd.DataFrame({"day": [2, 1, 1, 1, 2, 2], "site": list("xxyxxy")}),
        [(2, "x"), (1, "x"), (1, "y"), (1, "x"), (2, "x"), (2, "y")],
        pd.to_datetime(["2020-03", "2020-01", "2020-02", "2020-01", "2020-03", "2020-04"]),
    ],
)
def test_labels_of_any_kind_give_the_same_law(blocks):
    pairings = all_pairings(6)
    expected = logp(pms.HammingPermutation.dist(blocks=[2, 0, 1, 0, 2, 3], gamma=1.0), pairings)
    found = logp(pms.HammingPermutation.dist(blocks=blocks, gamma=1.0), pairings)
    np.testing.assert_allclose(found, expected)


def test_odds_favour_the_crossed_pairing():
    prior = pms.Permutation.dist(special.logit([[0.95, 0.94], [0.93, 0.01]]))
    assert np.exp(logp(prior, [1, 0])) == pytest.approx(0.999, abs=1e-4)


def test_matching_leaves_a_forbidden_row_unmatched():
    assert (draw(pms.Matching.dist([[-np.inf, -np.inf], [0, 1]]), 50)[:, 0] == 2).all()


def test_gamma_is_learned_from_observed_rankings():
    rankings = draw(pms.HammingPermutation.dist(5, gamma=1.0), 20)
    with pm.Model() as model:
        pms.HammingPermutation("ranks", 5, gamma=pm.Flat("gamma"), observed=rankings)
    logp = model.compile_logp(mode="FAST_COMPILE")
    best = optimize.minimize_scalar(lambda gamma: -logp({"gamma": gamma}), bounds=(-5, 5)).x
    expected = pms.mismatch_distribution(5, gamma=best) @ np.arange(6)
    assert expected == pytest.approx((rankings != range(5)).sum(axis=1).mean(), rel=1e-3)
    assert [each.name for each in model.free_RVs] == ["gamma"]


BAD = np.where(np.arange(9).reshape(3, 3) == 7, np.nan, 0.0)
CROWDED = np.where([[1, 0, 0], [1, 0, 0], [1, 1, 1]], 0, -np.inf)
HAMMING = pms.HammingPermutation


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pms.Permutation("p", BAD), "`scores` is nan at row 2, column 1"),
        (lambda: pms.Permutation("p", np.zeros((2, 3))), "square.*Matching"),
        (lambda: pms.Permutation("p", CROWDED), "rows 0, 1 .*Matching"),
        (lambda: pms.Permutation("p", [[0, 0], [-np.inf] * 2]), "every pair of row 1.*Matching"),
        (lambda: pms.Permutation("p", np.broadcast_to(0.0, (10**5,) * 2)), "limited to"),
        (lambda: pms.Permutation("p", np.eye(17), gamma=pm.Normal("g")), "not exact.*17 rows"),
        (lambda: pms.BandedPermutation("p", 50, 6, gamma=pm.Normal("g")), "not exact"),
        (lambda: pms.BandedPermutation("p", 9, 2, scores=[1, 0]), "`scores`.*3 in all"),
        (lambda: pms.BlockPermutation("p", ["a", None, "b"]), "no label for row 1"),
        (lambda: HAMMING("p", 5, mismatch_rate=1.2), "`mismatch_rate`.*1.2"),
        (lambda: HAMMING("p", 3, mismatch_rate=[0.1, -0.2, 0.3]), "-0.2 at row 1"),
        (lambda: HAMMING("p", 5, mismatch_rate=[0.1, 0.2]), "`mismatch_rate`.*shape"),
        (lambda: HAMMING("p", 5), "exactly one"),
        (lambda: HAMMING("p", 5, gamma=1, blocks=LABELS), "`blocks` has 6 labels"),
        (lambda: HAMMING("p", 5, gamma=1, safe=[True, False]), "`safe`"),
        (lambda: HAMMING("p", 5, gamma=1, shape=4), "`shape` gives 4"),
        (lambda: HAMMING("p", 5, gamma=1, dims="three"), "`dims` gives 3"),
        (lambda: HAMMING("p", 3, gamma=1, observed=[0, 1.5, 2]), "`observed` has 1.5 at row 1"),
        (lambda: HAMMING("p", 3, gamma=1, observed=[0, np.nan, 2]), "`observed` has nan at row 1"),
        (lambda: HAMMING("p", 3, gamma=1, initval=[0, 2, 2]), "`initval`.*rows 1, 2"),
    ],
)
def test_bad_input_is_named(build, message):
    with pm.Model(coords={"three": range(3)}) as model, pytest.raises(ValueError, match=message):
        build()
    assert "p" not in model.named_vars


@pytest.mark.parametrize("hub", ["row", "column"])
def test_a_hub_or_ties_do_not_make_a_matchings_start_quadratic(hub):
    """The best start would take minutes here. This one is valid, and nearly as good."""
    n, rng = 100_000, np.random.default_rng(0)
    rows = np.repeat(np.arange(n), 4)
    columns = np.column_stack([np.zeros(n, int), rng.integers(n, size=(n, 3))]).ravel()
    table = sparse.csr_array((np.ones(4 * n), (rows, columns)), (n, n)).minimum(1)
    table = table.T.tocsr() if hub == "row" else table
    start = pms.Matching.dist(table).owner.op.structure.reference
    linked = np.flatnonzero(start < n)
    assert len(set(start[linked])) == len(linked)
    assert table[linked, start[linked]].all()
    assert len(linked) > 0.97 * (csgraph.maximum_bipartite_matching(table) >= 0).sum()
