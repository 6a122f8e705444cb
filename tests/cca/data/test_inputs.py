import numpy as np
import pandas as pd
import pytest

from pm_shuffle import learn_structure
from tests.cca.designs import FACTORS, GRAPH, METHODS, SLOPE, assert_same_fit, draw

WORDS = ["never", "rarely", "sometimes", "often", "always"]


@pytest.fixture(scope="module")
def ratings():
    return draw(1500, steps=(-1.5, -0.5, 0.5, 1.5))[0] + 1


@pytest.mark.parametrize(
    "respell",
    [
        lambda table: table.astype(bool),
        lambda table: table.astype("Int64"),
        lambda table: table.map(["No", "YES"].__getitem__),
        lambda table: table.to_numpy(),
        lambda table: table.assign(comment="text").iloc[::-1, ::-1],
    ],
)
def test_spellings_of_binary_answers_give_one_fit(answers, fit, respell):
    assert_same_fit(fit, learn_structure(respell(answers), FACTORS))


def test_words_and_categoricals_give_the_fit_of_their_numbers(ratings):
    fit, words = learn_structure(ratings, FACTORS), (ratings - 1).map(WORDS.__getitem__)
    assert fit.intercept is None and fit.cutpoints.shape == (12, 4)
    assert_same_fit(fit, learn_structure(words, FACTORS))
    ordered = words.astype(pd.CategoricalDtype(WORDS, ordered=True))
    assert_same_fit(fit, learn_structure(ordered, FACTORS))


@pytest.mark.parametrize("method", METHODS)
def test_binary_and_ordinal_items_mix_with_blanks(method):
    data = draw(6000, steps=(-0.7, 0.7))[0]
    data[list("aeg")] = (data[list("aeg")] > 0).astype(int)
    data = data.mask(np.random.default_rng(0).random(data.shape) < 0.1)
    data.iloc[0] = np.nan
    fit = learn_structure(data, FACTORS, method=method)
    assert set(GRAPH.edges) <= set(fit.graph.edges)
    assert fit.cutpoints.loc["a", 1] == np.inf
    assert (abs(fit.slope - SLOPE) < 4 * fit.standard_errors["slope"]).all()


def test_a_level_that_nobody_chose_is_kept_and_scored(ratings):
    fit = learn_structure(ratings.replace(3, 2), FACTORS, levels=range(1, 6), max_edges=2)
    assert fit.encoding.levels["a"] == [1, 2, 3, 4, 5]
    scores = fit.embed(pd.DataFrame({item: [2, 3, 4] for item in GRAPH.items}))
    assert (np.diff(scores["f"]) > 0).all()


def test_codes_for_no_answer_must_be_declared(ratings):
    blank = (ratings.index % 10 == 0)[:, None] & (ratings.columns == "c")
    with pytest.raises(ValueError, match="'c' has the value 99"):
        learn_structure(ratings.mask(blank, 99), FACTORS)
    declared = learn_structure(ratings.mask(blank, 99), FACTORS, missing=[99], max_edges=2)
    assert_same_fit(learn_structure(ratings.mask(blank), FACTORS, max_edges=2), declared)


@pytest.mark.parametrize("method", METHODS)
def test_items_never_asked_together_are_untestable(method):
    data = draw(12_000)[0].astype(float)
    data.loc[::2, "b"] = data.loc[1::2, "f"] = np.nan
    fit = learn_structure(data, FACTORS, method=method)
    assert fit.graph.edges == GRAPH.edges
    assert fit.pairs.set_index(["item_1", "item_2"]).status["b", "f"] == "untestable"
    assert np.isnan(fit.residuals.loc["b", "f"]) and "b ~~ f" in fit.summary()


@pytest.mark.parametrize("method", ["posterior", "latent"])
def test_frequency_weights_are_repeated_rows(answers, method):
    counted = answers.value_counts().reset_index()
    weighted = learn_structure(counted, FACTORS, weights="count", method=method)
    repeated = learn_structure(answers, FACTORS, method=method)
    assert_same_fit(repeated, weighted)
    np.testing.assert_allclose(weighted.search_slope, repeated.search_slope, atol=1e-4)


def test_sampling_weights_undo_selection_whatever_their_scale():
    data = draw(40_000)[0]
    chance = np.where(data["b"] == data["k"], 0.9, 0.3)
    kept = np.random.default_rng(0).random(len(data)) < chance
    one, other = (
        learn_structure(data[kept], FACTORS, sampling_weights=scale / chance[kept])
        for scale in (1, 1000)
    )
    assert_same_fit(one, other)
    assert one.graph.edges == GRAPH.edges
    assert ("b", "k") in learn_structure(data[kept], FACTORS).graph.edges


@pytest.mark.parametrize(
    ("change", "factors", "message"),
    [
        (lambda table: table.assign(b=1), FACTORS, "'b' is constant"),
        (lambda table: table.assign(b=table["k"]), FACTORS, "'b' and 'k' are duplicates"),
        (lambda table: table.assign(b=np.nan), FACTORS, "Nobody answered item 'b'"),
        (lambda table: table.drop(columns="b"), FACTORS, "no column for 'b'"),
        (lambda table: table, FACTORS | {"again": ["b", "b"]}, "'b' is listed 2 times"),
        (lambda table: table.head(0), FACTORS, "no rows"),
    ],
)
def test_faulty_items_are_named(answers, change, factors, message):
    with pytest.raises(ValueError, match=message):
        learn_structure(change(answers), factors)
