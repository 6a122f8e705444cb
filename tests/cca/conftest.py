import pytensor
import pytest

from pm_shuffle import learn_structure
from tests.cca.designs import FACTORS, draw


@pytest.fixture
def uncompiled():
    """Run graphs in Python: for a few evaluations, compiling them would take most of the time."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@pytest.fixture(scope="package")
def answers():
    return draw()[0]


@pytest.fixture(scope="package")
def fit(answers):
    return learn_structure(answers, FACTORS)
