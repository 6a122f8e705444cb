"""The compiled mean over partners, against SciPy."""

import numpy as np
import pytest
from scipy import special, stats

from pm_shuffle.permutation.core.likelihood import log_means
from pm_shuffle.permutation.model.compiled import compile_model
from tests.permutation.models import line_model, shuffled_line


@pytest.mark.parametrize("sigma", [0.01, 1.0])
@pytest.mark.usefixtures("uncompiled")
def test_the_mean_density_ignores_partners_without_weight(sigma):
    (x, y, _), rng = shuffled_line(600), np.random.default_rng(0)
    compiled = compile_model(line_model(x, y))
    point = compiled.initial_point(0) | {"slope": np.array(3.0), "sigma_log__": np.log(sigma)}
    columns = rng.integers(600, size=(7, 600), dtype=np.int32)
    weights = rng.random(columns.shape, np.float32) * (rng.random(columns.shape) < 0.7)
    weights[0] += 0.1
    found = log_means(compiled.conditionals["perm"].scorer(point)[0], columns, weights)
    logs = np.where(weights > 0, stats.norm.logpdf(y, 3 * x[columns], sigma), -np.inf)
    expected = special.logsumexp(logs, axis=0, b=weights / weights.sum(axis=0))
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-4)
