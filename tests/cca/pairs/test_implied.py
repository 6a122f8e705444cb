import numpy as np
from scipy.optimize import approx_fprime

from pm_shuffle import ItemGraph
from pm_shuffle.cca.pairs.implied import LoadingPattern, product_matrix, pull_back_products


def test_any_pattern_of_loadings_gives_the_matrix_product_and_its_jacobian():
    factors = {"f": list("bcd"), "g": list("de"), "h": list("abd"), "w": list("ae")}
    graph, rng = ItemGraph(factors, uncorrelated=["w"]), np.random.default_rng(0)
    pattern, vector = LoadingPattern(graph), rng.uniform(-0.6, 0.6, 10 + 3)

    def products(vector):
        loadings, upper = np.zeros((5, 4)), np.zeros((4, 4))
        loadings[*graph.loadings], upper[np.triu_indices(3, 1)] = np.split(vector, [10])
        matrix = loadings @ (np.eye(4) + upper + upper.T) @ loadings.T
        return np.append(matrix[np.triu_indices(5, 1)], matrix.diagonal())

    found = np.append(pattern.correlations(vector), pattern.communalities(vector))
    np.testing.assert_allclose(found, products(vector))
    expected = approx_fprime(vector, products)
    np.testing.assert_allclose(pattern.jacobian(vector).toarray(), expected, atol=1e-7)
    np.testing.assert_allclose(pattern.communality_jacobian(vector), expected[10:], atol=1e-7)

    compiled = graph.loadings, vector[:10], pattern.matrices(vector)[1]
    np.testing.assert_allclose(product_matrix(*compiled, 5)[pattern.pairs], found[:10])
    weights = np.triu(rng.normal(size=(5, 5)))
    by_values, by_corr = pull_back_products(*compiled, weights)
    pulled = np.append(by_values, 2 * by_corr[np.triu_indices(3, 1)])
    flat = np.append(weights[pattern.pairs], weights.diagonal())
    np.testing.assert_allclose(pulled, flat @ expected, atol=1e-6)
