import io

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special

import pm_shuffle as pms
from tests.permutation.models import QUIET, as_trace
from tests.permutation.reference import all_pairings, link_probabilities, log_weights

PAIRS = pd.DataFrame(
    {
        "unique_id_l": ["b", "a", "a", "c"],
        "unique_id_r": [30, 10, 30, 20],
        "match_weight": [4.0, 2.0, 3.0, -2.0],
    }
)
DENSE = np.log(2) * np.array([[2, -np.inf, 3], [-np.inf, -np.inf, 4], [-np.inf, -2, -np.inf]])


def law(scores):
    pairings = all_pairings(3, 3)
    logs = log_weights(pairings, np.pad(scores, [(0, 0), (0, 1)]))
    return link_probabilities(pairings, special.softmax(logs))[:, :3]


def test_ids_reach_the_links():
    scores = pms.link_scores(PAIRS)
    with pm.Model():
        pms.Matching("match", scores)
        links = scores.links(pm.sample(4000, tune=20, chains=1, random_seed=1, **QUIET))
    truth = pd.DataFrame(law(DENSE), list("abc"), [10, 20, 30]).stack()
    found = links.set_index(["unique_id_l", "unique_id_r"])
    np.testing.assert_allclose(found["probability"], truth[found.index], atol=4.5 * 0.5 / 2000**0.5)
    assert found.index[found["best"]].tolist() == [("a", 10), ("b", 30)]


def test_overlap_sets_the_expected_links():
    """These pairs form no cycle, so the shift is exact."""
    assert law(DENSE + pms.link_scores(PAIRS, overlap=0.9).shift).sum() == pytest.approx(
        2.7, abs=0.01
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\na", "\n,,\na"),
        lambda text: text.replace("match_weight", " Match_Weight"),
        lambda text: text.replace("\nb", "\n b "),
        lambda text: text + "b,30,4.0\n",
    ],
)
def test_untidy_files_give_the_same_scores(change):
    found = pms.link_scores(pd.read_csv(io.StringIO(change(PAIRS.to_csv(index=False)))))
    assert (found.left_ids.tolist(), found.right_ids.tolist()) == (list("abc"), [10, 20, 30])
    np.testing.assert_allclose(found.scores.toarray(), np.nan_to_num(DENSE, neginf=0))


def test_probabilities_and_a_files_own_order():
    pairs = PAIRS.assign(p=special.expit(np.log(2) * PAIRS["match_weight"]))
    found = pms.link_scores(pairs, weight="p", scale="probability", left_ids=list("cdab"))
    np.testing.assert_allclose(found.scores.toarray()[[2, 3, 0]], np.nan_to_num(DENSE, neginf=0))
    assert found.scores[[1]].nnz == 0


def test_relinked_copies_follow_the_draws():
    trace = as_trace([[0, 2, 3], [2, 3, 1]], unmatched_value=3)
    left = pd.DataFrame({"y": [3, 1, 2]}, list("cab"))
    right = pd.DataFrame({"x": [2**60 + 1, 5, 6], "y": list("uvw")}, [30, 20, 10])
    first, second = pms.link_scores(PAIRS).relink(trace, left, right, copies=2, keep=True)
    assert first["unique_id_l"].tolist() == list("abc")
    assert first["x"].tolist() == [6, 2**60 + 1, pd.NA]
    assert second["unique_id_r"].tolist() == [30, pd.NA, 20]
    by_place = pms.relink(trace, left, right, copies=1, keep=True)[0]
    assert by_place.index.tolist() == list("cab")
    assert by_place["y_right"].tolist()[:2] == ["u", "w"]


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (PAIRS.drop(columns="match_weight"), {}, "column named 'match_weight'"),
        (PAIRS.assign(match_weight=[1, "2,5", 3, 4]), {}, "'2,5' in row 1"),
        (PAIRS.assign(unique_id_r=[1, 2, None, 4]), {}, "no 'unique_id_r' in row 2"),
        (PAIRS.assign(unique_id_r=30), {}, r"\(a, 30\) two different"),
        (PAIRS, {"scale": "probability"}, "4.0 in row 0"),
        (PAIRS, {"right_ids": [10, 20]}, "id 30"),
        (PAIRS.assign(unique_id_l=[*"baa", "Total"]), {}, "Row 3 .* total"),
        (PAIRS, {"overlap": 95}, "`overlap`"),
    ],
)
def test_bad_pairs_are_named(pairs, options, message):
    with pytest.raises(ValueError, match=message):
        pms.link_scores(pairs, **options)
