"""Groups, on answers drawn here from a multivariate probit."""

import json

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.stats import norm

from pm_shuffle import ItemGraph, StructureFit, fit_structure, learn_structure
from tests.cca.designs import assert_same_fit

ITEMS = list("abcdefghijkl")
FACTORS = {"one": ITEMS[:6], "two": ITEMS[6:]}
SLOPE = np.tile([1.0, 0.8, 1.3, -0.9, 1.2, 1.1], 2)
INTERCEPT, CUTS = np.linspace(-0.5, 0.3, 12), np.array([-1.2, 0, 1.2])
MEAN, SD, CORR = np.array([0.5, -0.3]), np.array([1.3, 0.9]), (0.4, 0.1)
SHIFTED = {("b", "shift"): 0.4, ("i", "shift"): 0.4}


def draw(n_rows=2000, seed=0, effects=SHIFTED, labels="xy", odd="y", edge=0.0, cuts=CUTS):
    """Return answers and factors. The last group has MEAN and SD, and ``odd`` has the effects."""
    rng, tables, latents = np.random.default_rng(seed), [], []
    for label in labels:
        own = pd.DataFrame(0.0, ITEMS, ["shift", "slope", "spread"])
        for place, size in effects.items():
            own.loc[place] = size * (label == odd)
        last, residual = label == labels[-1], np.eye(12)
        latent = rng.multivariate_normal(
            [0, 0], [[1, CORR[last]], [CORR[last], 1]], n_rows, method="cholesky"
        )
        latents.append(MEAN + SD * latent if last else latent)
        residual[2, 10] = residual[10, 2] = edge
        noise = rng.multivariate_normal(np.zeros(12), residual, n_rows, method="cholesky")
        shift, slope, spread = own.to_numpy().T
        values = (SLOPE + slope) * latents[-1].repeat(6, axis=1) + INTERCEPT + shift
        values += np.exp(spread) * noise
        values = values if cuts is None else np.digitize(values, cuts)
        tables.append(pd.DataFrame(values, columns=ITEMS).assign(site=label))
    return pd.concat(tables, ignore_index=True), np.vstack(latents)


def flagged(fit):
    return "".join(fit.dif.index[fit.dif > 0.5])


def distances(fit):
    """The estimates' distances from the truth, in standard errors."""
    errors = fit.standard_errors
    return {
        "mean": (fit.group_means - MEAN).iloc[-1] / errors["group_means"].iloc[-1],
        "variance": (fit.group_variances - SD**2).iloc[-1] / errors["group_variances"].iloc[-1],
        "slope": (fit.slope - SLOPE) / errors["slope"],
        "loading": (fit.loadings.sum(axis=1) - SLOPE / np.hypot(1, SLOPE))
        / errors["loadings"].sum(axis=1),
    }


def assert_true(fit, items):
    assert flagged(fit) == items and fit.converged
    assert abs(np.concatenate(list(distances(fit).values()))).max() < 4


@pytest.fixture(scope="module")
def answers():
    return draw(edge=0.4)[0]


@pytest.fixture(scope="module")
def fit(answers):
    return learn_structure(answers, FACTORS, group="site")


def test_the_gap_the_shifted_items_and_the_edge_are_found(fit):
    assert_true(fit, "bi")
    assert fit.graph.edges == [("c", "k")] and not fit.graph.cross_loadings
    assert fit.edges["effect"].iloc[0] == fit.dependence.iloc[0]
    assert abs(fit.dependence.iloc[0] - 0.4) < 4 * fit.edges["effect_se"].iloc[0]
    assert (fit.group_means.loc["x"] == 0).all() and (fit.group_variances.loc["x"] == 1).all()
    assert (
        abs(fit.cutpoints - CUTS + INTERCEPT[:, None]) < 4 * fit.standard_errors["cutpoints"]
    ).all(axis=None)
    corr = fit.group_corr.xs("one", level="factor")["two"]
    np.testing.assert_allclose(corr, CORR, atol=4 * fit.standard_errors["corr"].iloc[0, 1])
    assert "Items that work differently" in fit.summary()


def test_large_shifts_make_an_edge_only_without_groups():
    answers = draw(effects=dict.fromkeys(SHIFTED, 2.0), cuts=[0])[0]
    assert ("b", "i") in learn_structure(answers, FACTORS).graph.edges
    fit = learn_structure(answers, FACTORS, group="site")
    assert not fit.graph.edges and not fit.graph.cross_loadings
    assert_true(fit, "bi")


def test_two_equal_choices_of_anchors_leave_the_gap_in_doubt():
    rng, second = np.random.default_rng(7), np.arange(40_000)[:, None] % 2
    responses = rng.normal(size=second.shape) + rng.normal(size=(len(second), 4))
    responses += second * [0.4, 0.4, -0.4, -0.4]
    answers = pd.DataFrame(np.digitize(responses, CUTS), columns=ITEMS[:4]).assign(site=second)
    fit = fit_structure(answers, {"one": ITEMS[:4]}, group="site")
    assert (abs(fit.dif - 0.5) < 0.35).all()
    gap, error = fit.group_means.iloc[1, 0], fit.standard_errors["group_means"].iloc[1, 0]
    assert abs(gap) + 0.4 < 2 * error < 1.6


def test_each_kind_of_effect_is_told_and_measured():
    effects = {("a", "slope"): -0.5, ("d", "shift"): -0.5, ("h", "spread"): 0.5}
    fit = fit_structure(draw(4000, 1, effects)[0], FACTORS, group="site")
    found = fit.dif_effects.set_index(["item", "kind"])
    assert list(found.index) == list(effects) and (found["group"] == "y").all()
    assert (abs(found["effect"] - list(effects.values())) < 4 * found["effect_se"]).all()
    assert_true(fit, "adh")


@pytest.mark.slow
def test_the_first_of_several_groups_can_be_the_odd_one():
    answers = draw(1500, 2, dict.fromkeys(SHIFTED, 0.6), labels="wxyz", odd="w")[0]
    fit = fit_structure(answers, FACTORS, group="site")
    assert_true(fit, "bi")
    assert list(fit.dif_effects["group"]) == ["w", "w"]


def test_continuous_items_and_dropout():
    answers = draw(seed=3, cuts=None)[0]
    answers.loc[answers["a"] + answers["c"] + answers["g"] < -1, list("efjkl")] = np.nan
    answers[list("efgh")] = answers[list("efgh")].round().clip(-1, 1)
    assert_true(fit_structure(answers, FACTORS, group="site", continuous=list("abcdijkl")), "bi")


def test_each_group_may_get_its_own_booklet():
    answers = draw(seed=4, effects={})[0]
    for label, items in ("x", list("ag")), ("y", list("fl")):
        answers.loc[answers["site"] == label, items] = np.nan
    fit = learn_structure(answers, FACTORS, group="site")
    assert_true(fit, "")
    assert "".join(fit.dif.index[fit.dif.isna()]) == "afgl" and not fit.graph.edges


def test_frank_edges_on_request(answers, fit):
    frank = fit_structure(answers, fit.graph, family="frank", group="site")
    assert frank.family == "frank" and frank.dependence.iloc[0] > 2
    assert abs(frank.embed(answers[::40]) - fit.embed(answers[::40])).max(axis=None) < 0.1


@pytest.mark.slow
def test_errors_hold_with_sampling_weights():
    runs = []
    for seed in range(40):
        answers, latent = draw(1200, seed, effects={})
        # People who stand high are sampled less often.
        weight = 1 + 2.0 * (latent[:, 0] > 0.5)
        kept = np.random.default_rng([seed, 1]).random(len(weight)) < 1 / weight
        answers = answers.assign(w=weight)[kept]
        fit = fit_structure(answers, FACTORS, group="site", sampling_weights="w")
        runs.append([(each**2).mean() for each in distances(fit).values()])
    assert (abs(np.mean(runs, axis=0) - 1) < 4 * np.std(runs, axis=0) / np.sqrt(39)).all()


def test_scores_are_each_groups_posterior(fit):
    rows, grid = draw(3, 5)[0].assign(c=np.nan), np.linspace(-7, 7, 141)
    points = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2)
    cutpoints = np.pad(fit.cutpoints, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
    for index, row in rows.iterrows():
        site, effects = row["site"], fit.dif_effects.set_index("item")["effect"]
        z = (points - fit.group_means.loc[site].to_numpy()) / fit.group_variances.loc[
            site
        ].to_numpy() ** 0.5
        mass = np.exp(-(z @ np.linalg.inv(fit.group_corr.loc[site]) * z).sum(axis=1) / 2)
        for at, item in enumerate(ITEMS):
            if item != "c":
                centre = fit.slope[item] * points[:, at // 6] + effects.get(item, 0) * (site == "y")
                mass *= np.diff(norm.cdf(cutpoints[at, row[item] :][:2] - centre[:, None]))[:, 0]
        mean = np.average(points, axis=0, weights=mass)
        sd = np.average((points - mean) ** 2, axis=0, weights=mass) ** 0.5
        np.testing.assert_allclose(fit.embed(rows).loc[index], [*mean, *sd], atol=0.01)
        np.testing.assert_allclose(fit.embed(row).iloc[0], [*mean, *sd], atol=0.01)


@pytest.mark.slow
def test_dask_polars_spellings_and_counts_give_the_same_fit(answers, fit):
    typed = answers.assign(
        site=answers["site"].mask(answers.index % 9 == 0, " " + answers["site"].str.upper())
    )
    typed.loc[len(typed)] = np.nan
    counted = answers.value_counts().reset_index()
    given = fit_structure(answers, fit.graph, group="site")
    with dask.config.set(scheduler="synchronous"):
        # The first partitions have only one of the groups.
        frame = dd.from_pandas(answers, npartitions=3)
        others = [fit_structure(frame, fit.graph, group="site")]
        pd.testing.assert_frame_equal(fit.embed(frame).compute(), fit.embed(answers))
    others.append(fit_structure(pl.DataFrame(answers.to_dict("list")), fit.graph, group="site"))
    others.append(fit_structure(typed, fit.graph, group="site"))
    others.append(fit_structure(counted, fit.graph, group="site", weights="count"))
    for other in others:
        assert_same_fit(given, other, 1e-3)
        pd.testing.assert_frame_equal(other.group_means, given.group_means, atol=1e-4)


def test_categories_choose_the_first_group(answers, fit):
    site = pd.Categorical(answers["site"], ["unused", "y", "x"])
    turned = fit_structure(answers.assign(site=site), fit.graph, group="site")
    assert list(turned.group_means.index) == ["y", "x"] and flagged(turned) == "bi"
    mean, variance = fit.group_means.loc["y"], fit.group_variances.loc["y"]
    np.testing.assert_allclose(turned.group_means.loc["x"], -mean / variance**0.5, atol=0.005)


def test_groups_are_saved(answers, fit, tmp_path):
    fit.save(path := tmp_path / "fit.json")
    loaded, record = StructureFit.load(path), json.loads(path.read_text())
    assert loaded.summary() == fit.summary() and loaded.dif.equals(fit.dif)
    pd.testing.assert_frame_equal(loaded.embed(answers[::50]), fit.embed(answers[::50]))
    record["groups"]["estimates"]["variance"][1][0] = -1.0
    path.write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"damaged.*groups' estimates"):
        StructureFit.load(path)


def in_y(table, **values):
    return table.assign(**{k: table[k].mask(table["site"] == "y", v) for k, v in values.items()})


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x[:2020], {}, "Group 'y' has too few rows: 20"),
        (lambda x: in_y(x.assign(w=1), w=0), {"weights": "w"}, "Group 'y' has too few rows: 0"),
        (lambda x: in_y(x, a=x["a"].clip(1)), {}, "group 'y' chose the level 0 of item 'a'"),
        (lambda x: x.assign(site=x["site"].mask(x.index == 7, " ")), {}, "Row 7 .* no group"),
        (lambda x: x.assign(site=x["site"].mask(x.index == 7)), {}, "Row 7 .* no group"),
        (lambda x: x[:2000], {}, r"at least two groups.*\['x'\]"),
        (lambda x: x.assign(site=x.index), {}, "4000 groups"),
        (lambda x: in_y(x, **dict.fromkeys("ghijkl", np.nan)), {}, "no item of 'two' in common"),
        (lambda x: x, {"group": "sight"}, "no column for 'sight'"),
        (lambda x: x, {"group": "a"}, "'a', which is an item"),
        (lambda x: x, {"group": ["site"]}, "name of a column"),
        (lambda x: x[ITEMS].to_numpy(), {}, "pass a data frame"),
        (lambda x: x, {"method": "latent"}, "takes no group"),
    ],
)
def test_bad_input_is_named(answers, change, options, message):
    with pytest.raises(ValueError, match=message):
        learn_structure(change(answers), FACTORS, **{"group": "site"} | options)


def test_a_declared_level_may_go_unchosen_in_a_group():
    answers, graph = draw(300, 6, effects={}, cuts=[-1, 0, 1, 3.6])[0], ItemGraph(FACTORS)
    assert not (answers.groupby("site").max() == 4).all(axis=None)
    assert_true(fit_structure(answers, graph, group="site", levels=range(5)), "")


def test_scores_need_a_known_group(answers, fit):
    for rows, message in [
        (answers.assign(site="z"), r"Row 0 has the unknown group 'z'.*\['x', 'y'\]"),
        (answers.assign(site=None), "Row 0 has answers but no group"),
        (answers[ITEMS], "no column for 'site'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.embed(rows)
