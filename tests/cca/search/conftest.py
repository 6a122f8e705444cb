import pytest

from pm_shuffle import learn_structure
from tests.cca.search.designs import FACTORS, draw


@pytest.fixture(scope="package")
def answers():
    return draw()[0]


@pytest.fixture(scope="package")
def fit(answers):
    return learn_structure(answers, FACTORS)
