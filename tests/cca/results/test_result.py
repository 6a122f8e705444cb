import io
import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

from pm_shuffle import StructureFit, cca_model, learn_structure
from tests.cca.designs import FACTORS, GRAPH, draw

ODD = ["$\\bad{$", "<b>&", "[red]x", "ü ~~ 問", 7, "a, 'b'"]


@pytest.fixture(scope="module")
def odd():
    names = dict(zip("aecghl", ODD, strict=True))
    factors = {
        label: [names.get(item, item) for item in items]
        for label, items in zip(["$\\f{$", 3, "h"], FACTORS.values(), strict=True)
    }
    data = draw(1500, steps=(-0.5, 0.5))[0].rename(columns=names)
    data["b"] = np.where(data["b"] > 0, "yes", "no")
    return data, learn_structure(data, factors)


def test_tables_agree_with_each_other(fit):
    assert list(fit.edges.index) == fit.graph.coords["edge"] == list(fit.dependence.index)
    assert list(zip(fit.edges["item_1"], fit.edges["item_2"], strict=True)) == fit.graph.edges
    loading = fit.slope / np.hypot(1, fit.slope)
    observed = fit.pairs.set_index(["item_1", "item_2"])["correlation"]["b", "k"]
    implied = loading["b"] * loading["k"] * fit.corr.loc["f", "h"]
    assert fit.residuals.loc["k", "b"] == pytest.approx(observed - implied)
    assert all(text in repr(fit) for text in ("a ~~ e", fit.stopped, f"{fit.slope['a']:.3f}"))


def test_the_graph_goes_into_a_model(answers, fit):
    model = cca_model(answers, fit.graph)
    assert list(model.coords["edge"]) == list(fit.dependence.index)


def test_the_family_goes_with_it(answers, uncompiled):
    graph = learn_structure(answers, FACTORS, family="gaussian").graph
    for options, is_correlation in ({}, True), ({"family": "frank"}, False):
        drawn = pm.draw(cca_model(answers, graph, **options)["dependence"], random_seed=0)
        assert (abs(drawn) < 1).all() == is_correlation
    with pytest.raises(ValueError, match=r"with_family\('frank'\)"):
        cca_model(answers, graph, likelihood="exact")


def test_scores_are_calibrated_and_better_with_edges(answers, fit):
    new, latent = draw(5000, seed=1)
    mean, sd = np.hsplit(fit.embed(new).to_numpy(), 2)
    assert np.mean(((mean - latent) / sd) ** 2) == pytest.approx(1, abs=0.07)
    plain = learn_structure(answers, FACTORS, max_edges=0).embed(new)[list(FACTORS)]
    assert np.mean((mean - latent) ** 2) < np.mean((plain - latent) ** 2)


@pytest.mark.parametrize("method", ["exact", "composite"])
def test_one_row_is_scored_by_name(answers, fit, method):
    rows = answers.head(3).astype(float).set_axis(["x", "y", "z"])
    whole = fit.embed(rows, method=method)
    rows.loc["y", "b"] = np.nan
    expected = fit.embed(rows, method=method).loc[["y"]]
    assert expected.loc["y", "f_sd"] > whole.loc["y", "f_sd"]
    for row in rows.loc[["y"], ::-1], rows.loc["y"][::-1]:
        pd.testing.assert_frame_equal(fit.embed(row, method=method), expected)
    np.testing.assert_allclose(fit.embed(rows.loc["y"].to_dict(), method=method), expected)


def test_a_blank_row_gets_the_prior(fit):
    scores = fit.embed(dict.fromkeys(GRAPH.items))
    np.testing.assert_allclose(scores, [[0, 0, 0, 1, 1, 1]], atol=1e-6)


def test_a_saved_fit_is_plain_json_and_scores_new_rows(odd, tmp_path):
    data, fit = odd
    fit.save(tmp_path / "fit.json")
    json.loads((tmp_path / "fit.json").read_text(), parse_constant=pytest.fail)
    loaded = StructureFit.load(tmp_path / "fit.json")
    assert loaded.graph == fit.graph and loaded.summary() == fit.summary()
    for name in "pairs", "path", "edges", "cutpoints":
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(fit, name), check_dtype=False)
    pd.testing.assert_frame_equal(loaded.embed(data.head(20)), fit.embed(data.head(20)))


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("plot", ["plot_graph", "plot_residuals", "plot_edge_probabilities"])
def test_names_stay_text_in_plots(odd, plot):
    ax = getattr(odd[1], plot)()
    ax.figure.savefig(io.BytesIO())
    shown = " ".join(text.get_text() for text in [*ax.texts, *ax.get_yticklabels()])
    plt.close(ax.figure)
    assert all(str(name) in shown for name in ODD)


def test_names_stay_text_in_the_summary(odd):
    assert all(str(name) in odd[1].summary() for name in [*ODD, "$\\f{$"])
