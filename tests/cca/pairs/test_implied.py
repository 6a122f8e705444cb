import numpy as np
from scipy.optimize import approx_fprime

from pm_shuffle.cca.pairs.implied import LoadingPattern, to_parameters


def test_any_pattern_of_loadings_gives_the_matrix_product_and_its_jacobian():
    item, factor = np.nonzero([[0, 0, 1], [1, 0, 1], [1, 0, 0], [1, 1, 1], [0, 1, 0]])
    pattern, rng = LoadingPattern(item, factor), np.random.default_rng(0)
    vector = rng.uniform(-0.6, 0.6, len(item) + 3)

    def product(vector):
        loadings, upper = np.zeros((5, 3)), np.zeros((3, 3))
        loadings[item, factor], upper[np.triu_indices(3, 1)] = np.split(vector, [len(item)])
        return (loadings @ (np.eye(3) + upper + upper.T) @ loadings.T)[np.triu_indices(5, 1)]

    implied, slopes = pattern.correlations(vector)
    np.testing.assert_allclose(implied, product(vector))
    expected, weights = approx_fprime(vector, product), rng.normal(size=10)
    np.testing.assert_allclose(pattern.jacobian(slopes).toarray(), expected, atol=1e-7)
    pulled = to_parameters(pattern.terms, slopes, weights, pattern.size)
    np.testing.assert_allclose(pulled, weights @ expected, atol=1e-6)
