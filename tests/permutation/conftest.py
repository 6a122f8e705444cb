import pymc as pm
import pytest

from tests.permutation.models import QUIET, line_model, shuffled_line


@pytest.fixture(scope="session")
def line():
    """A shuffled regression: its data, its model and a trace."""
    x, y, pairing = shuffled_line(200)
    model = line_model(x, y)
    trace = pm.sample(1000, tune=300, chains=2, model=model, random_seed=1, **QUIET)
    return {"x": x, "y": y, "pairing": pairing, "model": model, "trace": trace}
