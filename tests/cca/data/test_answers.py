import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pm_shuffle.cca.data.answers import read_answers

ITEMS = ["a", "b", "c"]
CODES = np.random.default_rng(0).integers(-1, [5, 5, 2], (200, 3))
CODES[5] = -1
CLEAN = pd.DataFrame(CODES, columns=ITEMS).replace(-1, np.nan)
WORDS = dict(enumerate(["never", "Rarely", "sometimes ", "OFTEN", "always"]))
OWN_SCALE = ["awful", "poor", "fair", "good", "great"]


def through_csv(table, **options):
    return pd.read_csv(io.StringIO(table.to_csv(index=False)), **options)


def ordered(column):
    return pd.Categorical(column.map(dict(enumerate(OWN_SCALE))), OWN_SCALE, ordered=True)


FORMS = {
    "from one": CLEAN + 1,
    "nullable integers": CLEAN.astype("Int64"),
    "text numbers": through_csv(CLEAN, dtype=str, keep_default_na=False),
    "words": CLEAN.assign(a=CLEAN.a.map(WORDS), b=CLEAN.b.map(WORDS)),
    "yes and no": CLEAN.assign(c=CLEAN.c.map({0: "No", 1: "yes"}).replace({"yes": "YES "})),
    "booleans": CLEAN.assign(c=CLEAN.c.astype("boolean")),
    "ordered categoricals": CLEAN.assign(a=ordered(CLEAN.a)),
    "unordered categoricals": CLEAN.assign(a=CLEAN.a.map(WORDS).astype("category")),
    "other columns": CLEAN.assign(id="x").iloc[:, ::-1].rename(columns={"b": " b "}),
    "capital headers": CLEAN.rename(columns=str.upper),
    "exact header first": CLEAN.assign(A=7),
    "array": CODES,
    "array with NaN": CLEAN.to_numpy(),
    "masked array": np.ma.masked_array(CODES.clip(0), CODES < 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_codes(form):
    np.testing.assert_array_equal(read_answers(FORMS[form], ITEMS).codes, CODES)


@pytest.mark.parametrize("form", ["from one", "words", "yes and no", "booleans", "other columns"])
def test_every_form_survives_a_csv_file(form):
    np.testing.assert_array_equal(read_answers(through_csv(FORMS[form]), ITEMS).codes, CODES)


@pytest.mark.parametrize("code", [99, -9, -1, 9, 2.5, "refused"])
def test_a_missing_code_is_honoured_or_named(code):
    table = (CLEAN + 1).astype(object)
    table.loc[table.b.isna(), "b"] = code
    np.testing.assert_array_equal(read_answers(table, ITEMS, missing=[code]).codes, CODES)
    with pytest.raises(ValueError, match=f"'b' has the value '?{code}"):
        read_answers(table, ITEMS)


def test_unknown_words_are_never_ordered_by_guess():
    table = CLEAN.assign(a=ordered(CLEAN.a).astype(object))
    with pytest.raises(ValueError, match=r"'a' has the values.*'awful'.*levels="):
        read_answers(table, ITEMS)
    np.testing.assert_array_equal(read_answers(table, ITEMS, levels={"a": OWN_SCALE}).codes, CODES)


def test_a_declared_level_that_nobody_chose_is_kept_for_new_data():
    table = (CLEAN + 1).replace(3, 4)
    encoding = read_answers(table, ITEMS, levels={"a": range(1, 6), "b": range(1, 6)}).encoding
    assert encoding.levels["a"] == [1, 2, 3, 4, 5]
    row = read_answers({"c": 2, "b": None, "a": 3}, ITEMS, encoding=encoding)
    assert row.codes.tolist() == [[2, -1, 1]]
    with pytest.raises(ValueError, match="'a' has the value 6"):
        read_answers({"a": 6, "b": 1, "c": 1}, ITEMS, encoding=encoding)


def test_too_many_levels_are_refused():
    with pytest.raises(ValueError, match="'a' has 200 different numbers"):
        read_answers(CLEAN.assign(a=range(200)), ITEMS)


def test_weights_are_aligned_by_label_and_checked():
    weights = pd.Series(np.arange(200.0))
    np.testing.assert_array_equal(read_answers(CLEAN, ITEMS, weights=weights[::-1]).weight, weights)
    with pytest.raises(ValueError, match=r"row 0 has -1"):
        read_answers(CLEAN, ITEMS, sampling_weights=weights - 1)


def test_only_an_empty_row_may_lack_a_weight():
    table = CLEAN.assign(w=2.0)
    table.loc[5, "w"] = np.nan
    assert read_answers(table, ITEMS, weights="w").weight.sum() == 398
    with pytest.raises(ValueError, match="row 6 has nan"):
        read_answers(table.assign(w=table.w.shift(fill_value=2)), ITEMS, weights="w")


def test_a_wrong_separator_is_suggested():
    with pytest.raises(ValueError, match=r"no column for 'a', 'b', 'c'.*'a;b;c'.*sep="):
        read_answers(pd.read_csv(io.StringIO(CLEAN.to_csv(sep=";", index=False))), ITEMS)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.permutations(ITEMS), st.integers(0, 3), st.sampled_from([float, object, "Int8", str]))
def test_codes_and_levels_give_back_the_answers(order, origin, dtype):
    table = CLEAN + origin
    answers = read_answers(table[order].astype(dtype), ITEMS)
    for item, codes in zip(ITEMS, answers.codes.T, strict=True):
        levels = np.append(answers.encoding.levels[item], np.nan)
        np.testing.assert_array_equal(levels[codes], table[item])
