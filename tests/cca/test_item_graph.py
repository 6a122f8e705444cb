import pickle

import pytest

from pm_shuffle import ItemGraph

FACTORS = {"z": ["q2", "q1"], "a": ["q3"]}


def test_everything_keeps_the_order_given():
    graph = ItemGraph(FACTORS, [("q3", "q2"), ("q1", "q2")], reversed=["q3"])
    assert graph.coords["item"] == ["q2", "q1", "q3"]
    assert graph.coords["factor"] == ["z", "a"]
    assert graph.coords["edge"] == ["q3 ~~ q2", "q1 ~~ q2"]
    assert graph.degree.tolist() == [2, 1, 1]
    assert graph == ItemGraph(graph.factors, graph.edges, graph.reversed)
    assert graph != ItemGraph(graph.factors, graph.edges)


def test_the_family_travels_with_the_graph():
    graph = ItemGraph(FACTORS, [("q3", "q2")], family="gaussian")
    assert graph.family == "gaussian" and graph == pickle.loads(pickle.dumps(graph))
    assert graph != graph.with_family("frank") == ItemGraph(FACTORS, graph.edges)
    with pytest.raises(ValueError, match=r"family must be one of.*'Frank'"):
        ItemGraph(FACTORS, family="Frank")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"f": ["a", "b", "b"]},), "'b' is listed 2 times under 'f'"),
        (({"f": "ab"},), "list of item names"),
        (({"f": []},), "'f' has no items"),
        (({"f": range(1001)},), "the limit is 1000"),
        ((FACTORS, [("q1", "q9")]), "'q9', which is in no factor"),
        ((FACTORS, [("q1", "q1")]), "two different items"),
        ((FACTORS, [("q1", "q2"), ("q2", "q1")]), "listed twice"),
        ((FACTORS, [], ["q9"]), "reversed names 'q9'"),
    ],
)
def test_a_bad_graph_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ItemGraph(*arguments)
