"""Statistics from whole rows, against a probit model that is written out here."""

from itertools import product

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr
from scipy.stats import chi2, multivariate_normal

from pm_shuffle import ItemGraph, fit_structure, learn_structure
from pm_shuffle.cca.families.correlation import draw_correlated
from pm_shuffle.cca.laws.draws import draw_answers
from pm_shuffle.cca.laws.parameters import Parameters
from pm_shuffle.cca.pairs.blanks import estimate
from pm_shuffle.cca.pairs.blanks.row_scores import row_scores
from pm_shuffle.cca.pairs.fit import fit_graph
from pm_shuffle.cca.pairs.likelihood import calibrated_arrays, calibrated_loglik
from pm_shuffle.cca.pairs.precision import MatrixPrecision, joint_precision
from pm_shuffle.cca.pairs.statistics import JointStatistics, PairStatistics

CUTS = np.array([-0.7, 0.0, 0.6])
EDGE = ("q1", "q8")


def design(size, effect=0.0):
    """Three factors that correlate 0.5, with slopes of 1, and the responses' correlations."""
    items, factor = [f"q{index}" for index in range(3 * size)], np.arange(3).repeat(size)
    corr = np.where(factor[:, None] == factor, 0.5, 0.25) + np.eye(3 * size) / 2
    corr[1, 8] = corr[8, 1] = corr[1, 8] + effect / 2
    return ItemGraph({f"f{k}": items[k * size : (k + 1) * size] for k in range(3)}), corr


GRAPH, CORR = design(4, 0.4)


def draw(pattern, n_rows, seed, graph=GRAPH, corr=CORR, cuts=CUTS):
    rng = np.random.default_rng(seed)
    # The default root of a matrix with equal eigenvalues differs between builds of LAPACK.
    responses = rng.multivariate_normal(np.zeros(len(corr)), corr, n_rows, method="cholesky")
    codes = np.digitize(responses, cuts)
    return pd.DataFrame(codes, columns=graph.items).mask(pattern(codes, rng))


def screening(codes, rng):
    return (codes[:, :1] < codes.max()) & np.isin(np.arange(12), [2, 3])


def dropout(codes, rng):
    total = codes[:, :4].sum(axis=1) + rng.normal(size=len(codes))
    return (total < np.median(total))[:, None] & (np.arange(12) >= 6)


def booklets(codes, rng):
    part = np.arange(12) % 4
    total = codes[:, part < 2].sum(axis=1) + rng.normal(size=len(codes))
    return part == np.where(total > np.median(total), 2, 3)[:, None]


def five_random(codes, rng):
    return rng.random(codes.shape).argsort(axis=1) >= 5


def chi_square(statistics, corr=CORR):
    gap = statistics.correlation - corr[statistics.tables.pairs]
    return gap @ joint_precision(statistics, gap * 0).times(gap)


def assert_recovers(fit, n_errors=4):
    errors, upper = fit.standard_errors, np.triu_indices(3, 1)
    assert (np.abs(fit.slope - 1) < n_errors * errors["slope"]).all()
    assert (np.abs(fit.corr.values - 0.5)[upper] < n_errors * errors["corr"].values[upper]).all()


def test_a_rows_scores_are_the_slopes_of_its_log_probability():
    corr = np.array([[1, 0.6, 0.5, 0], [0.6, 1, -0.2, 0], [0.5, -0.2, 1, 0], [0, 0, 0, 1]])
    cuts, upper = np.tile([-0.4, 0.8], (4, 1)), np.triu_indices(4, 1)
    places = np.diag(np.arange(4))
    places[upper] = places.T[upper] = np.arange(4, 10)
    codes = np.array([[*row, -1] for row in product(range(3), repeat=3)])

    def probabilities(vector):
        matrix, ends = np.eye(4), np.pad(vector[:8].reshape(4, 2), [(0, 0), (1, 1)])
        matrix[upper] = matrix.T[upper] = vector[8:]
        ends[:, 0], ends[:, -1] = -9, 9
        # Given the first response the others are bivariate normal: integrate over it.
        nodes, weights = np.polynomial.legendre.leggauss(40)
        result, beta = [], matrix[0, 1:3]
        rest = multivariate_normal(cov=matrix[1:3, 1:3] - np.outer(beta, beta))
        for row in codes:
            low, high = ends[range(3), row[:3]], ends[range(3), row[:3] + 1]
            z = (low[0] + high[0] + (high[0] - low[0]) * nodes)[:, None] / 2
            inner = rest.cdf(high[1:] - z * beta, lower_limit=low[1:] - z * beta)
            result.append((high[0] - low[0]) * weights @ (np.exp(-(z[:, 0] ** 2) / 2) * inner))
        return np.array(result) / np.sum(result)

    vector = np.append(cuts, corr[upper])
    mass = probabilities(vector)
    slopes = [(probabilities(vector + step) / mass - 1) / 1e-5 for step in 1e-5 * np.eye(14)]
    scores = row_scores(codes, cuts, corr, np.arange(8).reshape(4, 2), places)[0]
    assert np.sqrt(mass @ (scores - np.transpose(slopes)) ** 2).max() < 0.03


def test_a_whole_population_with_dropout_gives_its_own_correlations():
    loading, cuts = np.array([0.85, 0.8, 0.85, 0.8, 0.7]), np.array([0.3, -0.4, 0, 0.5, -0.2])
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    codes = np.array(list(product(range(2), repeat=5)))
    above = ndtr((nodes[:, None] * loading - cuts) / np.sqrt(1 - loading**2))
    mass = np.where(codes[:, None], above, 1 - above).prod(axis=2) @ weights / weights.sum()
    stays = np.array([0.1, 0.5, 0.9])[codes[:, :2].sum(axis=1)]
    rows = np.vstack([codes, np.where(np.arange(5) < 2, codes, -1)])
    counts = np.round(1e7 * np.append(mass * stays, mass * (1 - stays)))
    statistics = PairStatistics.read(rows, ItemGraph({"f": list("abcde")}), weights=counts)
    truth = np.outer(loading, loading)[np.triu_indices(5, 1)]
    np.testing.assert_allclose(statistics.correlation, truth, atol=0.006)
    np.testing.assert_allclose(statistics.thresholds[:, 0], cuts, atol=0.006)


@pytest.mark.parametrize("pattern", [screening, dropout, booklets])
def test_the_search_is_sure_of_just_the_true_edge(pattern):
    fit = learn_structure(draw(pattern, 6000, 0), GRAPH.factors)
    sure = fit.pairs[fit.pairs["probability"] > 0.99]
    assert sure[["item_1", "item_2"]].values.tolist() == [list(EDGE)]
    assert len(fit.graph.edges) + len(fit.graph.cross_loadings) <= 2
    assert_recovers(fit)


@pytest.mark.parametrize("method", ["single_shot", "pairwise"])
def test_the_published_searches_read_completed_tables(method):
    fit = learn_structure(draw(dropout, 3000, 1), GRAPH.factors, method=method, max_edges=1)
    assert fit.graph.edges == [EDGE]
    assert_recovers(fit)


def test_a_frank_edge_is_recovered():
    graph = ItemGraph(GRAPH.factors, [EDGE], family="frank")
    rng = np.random.default_rng(2)
    latent = draw_correlated(rng, 8000, 0.5 + np.eye(3) / 2)
    codes = draw_answers(rng, graph, latent, np.ones(12), np.tile(CUTS, (12, 1)), [5])
    codes[dropout(codes, rng)] = -1
    fit = fit_graph(PairStatistics.read(codes, graph), graph)
    assert abs(fit.parameters.dependence - 5) < 4 * fit.standard_errors().dependence < 3


def test_row_order_frequency_weights_and_dask_change_nothing():
    answers = draw(screening, 500, 3)
    counts = np.arange(500) % 3
    long = answers.loc[answers.index.repeat(counts)].sample(frac=1, random_state=0)
    spread = dd.from_pandas(answers.assign(n=counts), npartitions=3)
    one, other = PairStatistics.read(long, GRAPH), PairStatistics.read(spread, GRAPH, weights="n")
    for name in "thresholds", "correlation", "covariance":
        np.testing.assert_allclose(getattr(one, name), getattr(other, name), atol=1e-8)


def test_the_covariance_holds_under_sampling_weights():
    total, n_runs = 0, 6
    for seed in range(n_runs):
        answers = draw(dropout, 9000, seed, cuts=[0.2])
        # People who said no to the first item are sampled a fifth as often.
        weight = np.where(answers["q0"] == 0, 5.0, 1.0)
        kept = np.random.default_rng([seed, 1]).random(len(weight)) < 1 / weight
        total += chi_square(
            PairStatistics.read(answers[kept], GRAPH, sampling_weights=weight[kept])
        )
    assert 1e-3 < chi2.cdf(total, 66 * n_runs) < 1 - 1e-3


def test_a_rare_item_an_empty_level_and_blank_rows():
    answers = draw(dropout, 4000, 4)
    answers.loc[40:, "q5"] = answers.loc[3990:] = np.nan
    levels = dict.fromkeys(GRAPH.items, range(4)) | {"q6": range(5), "q7": [0, 1, 1.5, 2, 3]}
    statistics = PairStatistics.read(answers, GRAPH, levels=levels)
    assert 1e-3 < chi2.cdf(chi_square(statistics), statistics.tables.testable.sum()) < 1 - 1e-3
    assert np.diff(ndtr(statistics.thresholds[6]), append=1)[-1] < 0.005
    assert 0 < np.diff(ndtr(statistics.thresholds[7]))[1] < 0.005


def test_only_blanks_that_matter_cost_a_fit_to_whole_rows():
    stray = draw(lambda codes, rng: rng.random(codes.shape) < 0.01, 3000, 5)
    assert not isinstance(PairStatistics.read(stray, GRAPH), JointStatistics)
    # As few, but those of the people with the lowest answers.
    few = draw(
        lambda codes, _: (codes[:, :6].sum(axis=1) < 1)[:, None] & (np.arange(12) > 5), 9000, 5
    )
    assert few.isna().mean().max() < 0.05
    assert isinstance(PairStatistics.read(few, GRAPH), JointStatistics)


def test_beyond_the_limit_only_related_blanks_are_warned_of(monkeypatch):
    monkeypatch.setattr(estimate, "MAX_PARAMETERS", 50)
    PairStatistics.read(draw(five_random, 2000, 6), GRAPH)
    with pytest.warns(UserWarning, match="Blanks depend on answers.*102 thresholds"):
        PairStatistics.read(draw(dropout, 2000, 6), GRAPH)


def test_a_fit_that_does_not_settle_says_so(monkeypatch):
    monkeypatch.setattr(estimate, "_MAX_PASSES", 2)
    with pytest.warns(UserWarning, match="whole rows.*did not converge"):
        PairStatistics.read(draw(dropout, 2000, 6), GRAPH)


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore::UserWarning"
)  # with 67 answers, an item may reach the boundary
def test_five_items_of_thirty_give_honest_slopes():
    (graph, corr), runs = design(10), []
    for seed in range(10):
        fit = learn_structure(draw(five_random, 400, seed, graph, corr), graph.factors, max_edges=0)
        covered = np.abs(fit.slope - 1) < 1.645 * fit.standard_errors["slope"]
        runs.append([(fit.slope / np.hypot(1, fit.slope)).mean(), covered.mean()])
    (loading, coverage), errors = np.mean(runs, axis=0), np.std(runs, axis=0) / 3
    assert abs(loading - 0.5**0.5) < 0.01 + 3 * errors[0]
    assert coverage > 0.9 - 3 * errors[1] > 0.75


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pairs_of_few_rows_keep_the_weights_of_whole_rows_by_default():
    graph, corr = design(10, 0.4)
    answers, graph = draw(five_random, 400, 0, graph, corr), graph.replace(edges=[EDGE])
    default, normal = (fit_structure(answers, graph, family=name) for name in ("auto", "gaussian"))
    pd.testing.assert_frame_equal(default.corr, normal.corr)


def test_the_calibrated_deviance_at_the_truth_is_chi_square():
    graph, total, n_runs = ItemGraph(GRAPH.factors, [EDGE], family="gaussian"), 0, 6
    truth = Parameters(
        0.5 + np.eye(3) / 2, np.ones(12), np.tile(CUTS * 2**0.5, (12, 1)), np.array([0.4])
    )
    for seed, pattern in enumerate([screening, dropout, booklets] * 2):
        arrays = calibrated_arrays(PairStatistics.read(draw(pattern, 3000, seed), graph), graph)
        total -= 2 * calibrated_loglik(truth, *arrays)[0]
    assert 1e-3 < chi2.cdf(total, (36 + 12 + 3 + 1) * n_runs) < 1 - 1e-3


def test_a_question_that_gates_every_item_is_named():
    answers = draw(lambda codes, _: (codes[:, :1] < 3) & (np.arange(12) > 0), 2000, 8)
    with pytest.warns(UserWarning, match="'q0' never varies together with another"):
        PairStatistics.read(answers, GRAPH)


def test_factors_that_nobody_answers_together_have_no_known_correlation():
    answers = draw(lambda codes, _: np.arange(12) // 4 == np.arange(2000)[:, None] % 2, 2000, 9)
    with pytest.warns(UserWarning, match="Unidentified.*'f0'.*'f1'"):
        fit = learn_structure(answers, GRAPH.factors, max_edges=0)
    assert fit.standard_errors["corr"].iloc[0, 1] > 0.3
    assert (np.abs(fit.slope - 1) < 4 * fit.standard_errors["slope"]).all()


@pytest.mark.filterwarnings("ignore:At the boundary")
def test_a_fit_from_pairs_of_very_few_rows_is_saved(tmp_path):
    answers = draw(five_random, 60, 10, cuts=[0])
    assert np.abs(PairStatistics.read(answers, GRAPH).correlation).max() > 1
    fit = learn_structure(answers, GRAPH.factors, max_edges=0)
    fit.save(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(type(fit).load(tmp_path / "fit.json").pairs, fit.pairs)


def test_whole_rows_weights_can_leave_pairs_out():
    covariance = np.cov(np.random.default_rng(0).normal(size=(4, 10)))
    testable, kept = np.array([True, False, True, True, True]), [0, 2, 3]
    weights = MatrixPrecision(np.linalg.inv(covariance), testable).without(np.array([1, 2]))
    expected = np.zeros((5, 5))
    expected[np.ix_([0, 3, 4], [0, 3, 4])] = np.linalg.inv(covariance[np.ix_(kept, kept)])
    np.testing.assert_allclose(weights.times(np.eye(5)), expected, atol=1e-9)
