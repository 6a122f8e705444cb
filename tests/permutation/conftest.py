from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pymc as pm
import pytensor
import pytest

from tests.permutation.models import QUIET, line_model, sample_line, shuffled_line


@pytest.fixture
def uncompiled():
    """For models that take longer to compile than to run."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@pytest.fixture(scope="session")
def line():
    """A shuffled regression: its data, its model and a trace."""
    x, y, pairing = shuffled_line(200)
    model = line_model(x, y)
    trace = pm.sample(1000, tune=300, chains=2, model=model, random_seed=1, **QUIET)
    return {"x": x, "y": y, "pairing": pairing, "model": model, "trace": trace}


@pytest.fixture(scope="session")
def cached_line(line):
    """The same, sampled on one core of a new process.

    PyTensor 3 rounds differently in code that it has just compiled and in code from its cache, also
    in models without a pairing. New processes all load from the cache.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return line | {"trace": pool.submit(sample_line, 50).result()}
