"""The estimators that the study compares with. Each returns coefficients, or a covariance."""

import numpy as np
from scipy import optimize, special, stats
from scipy.ndimage import uniform_filter1d


def plain_fit(model, X, y, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    if model == "normal":
        both = np.column_stack([X, y])
        return both.T * weights @ both / weights.sum()
    target = y if model == "linear" else np.log(y + 0.5)
    beta = np.linalg.solve(X.T * weights @ X, X.T * weights @ target)
    if model == "linear":
        return beta
    return optimize.minimize(
        lambda b: weights @ (np.exp(X @ b) - y * (X @ b)),
        beta,
        jac=lambda b: X.T @ (weights * (np.exp(X @ b) - y)),
        hess=lambda b: X.T * (weights * np.exp(X @ b)) @ X,
        method="trust-exact",
    ).x


def _reweighted(model, X, y, weigh):
    estimate, weights = plain_fit(model, X, y), np.ones(len(y))
    for _ in range(100):
        weights, before = weigh(estimate, weights), estimate
        estimate = plain_fit(model, X, y, weights)
        if abs(estimate - before).max() < 1e-5:
            break
    return estimate


def robust(model, X, y):
    """Huber's weights on standardised residuals; for a covariance, on Mahalanobis distances."""

    def weigh(estimate, _):
        if model == "normal":
            both = np.column_stack([X, y])
            squares = (both * np.linalg.solve(estimate, both.T).T).sum(axis=1)
            return np.minimum(1, stats.chi2.ppf(0.9, both.shape[1]) / squares)
        if model == "poisson":
            return 1.345 / np.maximum(
                abs(y - np.exp(X @ estimate)) / np.exp(X @ estimate / 2), 1.345
            )
        residuals = abs(y - X @ estimate)
        return 1.345 / np.maximum(residuals / (np.median(residuals) / 0.6745), 1.345)

    return _reweighted(model, X, y, weigh)


def mixture(model, X, y, rate):
    """EM for a mixture of the model and the outcome's marginal law, at the true rate."""
    if model == "normal":
        wrong = sum(stats.multivariate_normal(cov=z.T @ z / len(z)).logpdf(z) for z in (X, y))
    elif model == "linear":
        wrong = stats.norm.logpdf(y, y.mean(), y.std())
    else:
        wrong = np.log(stats.poisson.pmf(y[:, None], y + 0.1).mean(axis=1))

    def weigh(estimate, weights):
        if model == "normal":
            right = stats.multivariate_normal(cov=estimate).logpdf(np.column_stack([X, y]))
        elif model == "linear":
            residuals = y - X @ estimate
            right = stats.norm.logpdf(residuals, 0, np.sqrt(weights @ residuals**2 / weights.sum()))
        else:
            right = stats.poisson.logpmf(y, np.exp(X @ estimate))
        return special.expit(right - wrong - special.logit(rate))

    return _reweighted(model, X, y, weigh)


def lahiri_larsen(model, X, y, blocks, rate):
    """Fit E[y] = Q mean by quasi-likelihood, where Q is the expected permutation matrix."""
    same = (blocks[:, None] == blocks) & ~np.eye(len(y), dtype=bool)
    Q = (1 - rate) * np.eye(len(y)) + rate * same / same.sum(axis=1, keepdims=True)
    if model == "linear":
        return plain_fit(model, Q @ X, y)

    def loss(beta):
        mean = np.exp(X @ beta)
        mixed = Q @ mean
        return (mixed - y * np.log(mixed)).mean(), (1 - y / mixed) @ Q * mean @ X / len(y)

    return optimize.minimize(loss, plain_fit(model, X, y), jac=True, method="BFGS").x


def averaging(model, X, y, width):
    """Fit the means of sliding windows, four bandwidths long, in place of the rows."""
    X, y = (uniform_filter1d(each * 1.0, 4 * width + 1, axis=0) for each in (X, y))
    return plain_fit(model, X, y.clip(0) if model == "poisson" else y)
