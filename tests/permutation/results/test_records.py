"""A record keeps its identity from the linker's table to the links."""

import io
from types import SimpleNamespace

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest

import pm_shuffle as pms
from tests.permutation.models import QUIET

# Both files are numbered from 0, in orders of their own. Survey record k is register record k + 1.
SURVEY = pd.DataFrame({"unique_id": [2, 0, 3, 1], "y": [3.0, 1.0, 0.0, 2.0]})
REGISTER = pd.DataFrame({"unique_id": [1, 3, 0, 2], "x": [1.0, 3.0, 0.0, 2.0]})
IDS = {"left_ids": SURVEY["unique_id"], "right_ids": REGISTER["unique_id"]}
PAIRS = pd.DataFrame(
    [(a, b, 40.0 if b == (a + 1) % 4 else -40.0) for a in range(4) for b in range(4)],
    columns=["unique_id_l", "unique_id_r", "match_weight"],
)
SPLINK = PAIRS.rename(columns={"unique_id_l": "unique_id_r", "unique_id_r": "unique_id_l"}).assign(
    source_dataset_l="register", source_dataset_r="survey"
)
MIXED = pd.concat(
    [SPLINK[:7], PAIRS[7:].assign(source_dataset_l="survey", source_dataset_r="register")]
)
EXPECTED = np.log(2) * np.where(SURVEY[["y"]].to_numpy() == REGISTER["x"].to_numpy(), 40, -40)
INDEXED = PAIRS.set_index(["unique_id_l", "unique_id_r"])


@pytest.mark.parametrize(
    ("pairs", "options"),
    [
        (SPLINK, {"left_dataset": "survey"}),
        (MIXED, {"left_dataset": "survey"}),
        (SPLINK, {"left": "unique_id_r", "right": "unique_id_l"}),
        (SimpleNamespace(as_pandas_dataframe=lambda: SPLINK), {"left_dataset": "survey"}),
        (pl.from_pandas(SPLINK), {"left_dataset": "survey"}),
        (pl.from_pandas(PAIRS).lazy(), {"left_ids": pl.Series(IDS["left_ids"].to_numpy())}),
        (pa.table(PAIRS), {"right_ids": pa.table(REGISTER)["unique_id"]}),
        (INDEXED, {}),
        (INDEXED["match_weight"].swaplevel(), {}),
        (INDEXED["match_weight"].rename(None).rename_axis(["rec_id_1", "rec_id_2"]), {}),
    ],
)
def test_any_table_gives_the_outcome_file_the_rows(pairs, options):
    np.testing.assert_allclose(pms.link_scores(pairs, **IDS | options).scores.toarray(), EXPECTED)


def test_ids_that_fit_one_side_tell_the_files_apart():
    pairs = SPLINK.assign(unique_id_l=SPLINK["unique_id_l"] + 1)
    found = pms.link_scores(pairs, **IDS | {"right_ids": IDS["right_ids"] + 1})
    np.testing.assert_allclose(found.scores.toarray(), EXPECTED)


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (SPLINK, {}, "'register' and 'survey'. Which has the outcomes"),
        (SPLINK.rename(columns=str.upper), {"left_ids": None, "right_ids": None}, "Which has"),
        (SPLINK, {"left_dataset": "census"}, "'register' and 'survey'"),
        (PAIRS, {"left_dataset": "survey"}, "source_dataset_l"),
        (SPLINK.assign(source_dataset_l=["census", "register"] * 8), {}, "'census', 'register'"),
        (SPLINK.assign(source_dataset_l=["register", "survey"] * 8), {}, "Row 1 .* of 'survey'"),
        (PAIRS.assign(unique_id_l=[7, "7"] * 8), {"left_ids": None}, "such as 7 and '7'"),
        (PAIRS, {"right_ids": [0, 1, 2, 3, "3"]}, "`right_ids` mixes"),
        (PAIRS, {"right_ids": {0, 1, 2, 3}}, "in the file's order"),
        (PAIRS.assign(match_weight=0.9), {}, "`scale`"),
        (PAIRS.assign(percent=90), {"weight": "percent"}, "`scale`"),
        (PAIRS.assign(match_probability=0.9), {"weight": "Match_Probability"}, "scale="),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(pairs, options, message):
    with pytest.raises(ValueError, match=message):
        pms.link_scores(pairs, **IDS | options)


def outcome_model(scores):
    with pm.Model() as model:
        match = pms.Matching("match", scores)
        means = pm.Normal("slope", 0, 5) * np.append(REGISTER["x"], 0)
        pm.Normal("y", means[match], 0.1, observed=SURVEY["y"])
    return model


@pytest.mark.parametrize("fitter", [pm.sample, pms.sample, pms.mcem])
@pytest.mark.parametrize("given", [{}, {"left_ids": IDS["left_ids"]}])
def test_outcomes_need_the_order_of_both_files(fitter, given):
    with pytest.raises(ValueError, match="`left_ids` and `right_ids`"):
        fitter(model=outcome_model(pms.link_scores(PAIRS, **given)))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    model = outcome_model(pms.link_scores(SPLINK, left_dataset="survey", **IDS))
    trace = pm.sample(10, tune=30, chains=1, model=model, random_seed=1, **QUIET)
    fit, path = (
        pms.mcem(model, random_seed=1, progressbar=False),
        tmp_path_factory.mktemp("t") / "t",
    )
    trace.to_netcdf(str(path))
    return [trace, az.from_netcdf(str(path)), fit, fit.to_inference_data()]


@pytest.mark.parametrize("side", IDS)
def test_a_result_knows_its_records(results, side):
    scores = pms.link_scores(PAIRS, **IDS)
    resorted = pms.link_scores(PAIRS, **IDS | {side: range(4)})
    for result in results:
        links = scores.links(result)
        assert links["unique_id_r"].tolist() == ((links["unique_id_l"] + 1) % 4).tolist()
        with pytest.raises(ValueError, match="in another order"):
            resorted.links(result)
        with pytest.raises(ValueError, match="in another order"):
            resorted.relink(result, SURVEY, REGISTER)
    with pytest.raises(ValueError, match="another order"):
        pms.compute_log_likelihood(results[0], outcome_model(resorted))


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file,
        lambda file: file.set_index("unique_id").rename_axis("id").sort_index(),
        lambda file: pl.from_pandas(file[::-1]).rename({"unique_id": "person"}),
    ],
)
def test_files_are_relinked_by_id(results, change):
    [copy] = pms.link_scores(PAIRS, **IDS).relink(results[0], change(SURVEY), change(REGISTER), 1)
    assert copy["x"].tolist() == copy["y"].tolist() == SURVEY["y"].tolist()


def test_files_of_unclear_order_are_not_relinked(results):
    [copy] = pms.relink(results[0], SURVEY, pl.from_pandas(REGISTER), 1)
    assert copy["x"].tolist() == copy["y"].tolist()
    with pytest.raises(ValueError, match="`right` is not in the order"):
        pms.relink(results[0], SURVEY, REGISTER.sort_values("x", ignore_index=True))
    survey = SURVEY.rename(columns={"unique_id": "person"})[["person"]]
    with pytest.raises(ValueError, match=r"any of \['its index', 'person'\]"):
        pms.link_scores(PAIRS, **IDS).relink(results[0], survey, REGISTER)


def test_a_prior_without_ids_is_checked_by_its_pairs():
    pairs = PAIRS.query("match_weight > 0")
    scores = pms.link_scores(pairs, **IDS)
    with pm.Model():
        pms.Matching("match", scores.scores)
        trace = pm.sample(5, tune=0, chains=1, **QUIET)
    assert len(scores.links(trace)) == 4
    with pytest.raises(ValueError, match="in another order"):
        pms.link_scores(pairs).links(trace)


def test_a_late_text_id_does_not_split_records():
    text = "unique_id_l,unique_id_r,match_weight\n" + "7,1,2\n" * 300_000 + "x,2,3\n"
    with pytest.warns(pd.errors.DtypeWarning):
        pairs = pd.read_csv(io.StringIO(text))
    with pytest.raises(ValueError, match="dtype=str"):
        pms.link_scores(pairs)
    assert pms.link_scores(pd.read_csv(io.StringIO(text), dtype=str)).scores.shape == (2, 2)
