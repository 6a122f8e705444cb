"""One replication of the study: a simulated file, and every method's error on it."""

import logging
from functools import cache
from threading import Lock

import baselines
import numpy as np
import pymc as pm
from designs import build_model, relative_error, simulate, with_data

import pm_shuffle as pms

_SHARED_MODELS = Lock()  # a worker's threads would overwrite each other's data


@cache
def _steps(setting):
    """Compiled once a setting. Each chain tunes them afresh."""
    with build_model(setting, False) as model:
        return [pm.NUTS(model.continuous_value_vars), pms.PermutationStep()]


def estimates(setting, data, rng, draws):
    shuffle, kind, level, _ = setting
    X, y, model = data.X, data.y, with_data(setting, data)

    def em(model, **options):
        return pms.mcem(model, random_seed=rng.integers(2**32), progressbar=False, **options)

    yield "naive", baselines.plain_fit(kind, X, y), True
    yield "known", baselines.plain_fit(kind, X[data.pairing], y), True
    yield "robust", baselines.robust(kind, X, y), True
    fits = {"MCEM": em(model), "uniform EM": em(model, method="uniform", max_iterations=15)}
    if shuffle != "band":
        fits["MCEM, rate learned"] = em(with_data(setting, data, learn_rate=True))
        yield "mixture", baselines.mixture(kind, X, y, level), True
    for name, fit in fits.items():
        yield name, fit.params["estimate"], fit.converged
    if shuffle == "band" and kind != "normal":
        yield "averaging", baselines.averaging(kind, X, y, level), True
    elif kind != "normal":
        yield "Lahiri–Larsen", baselines.lahiri_larsen(kind, X, y, setting.blocks, level), True
    trace = pm.sample(
        draws, tune=draws // 2, chains=1, step=_steps(setting), model=model, var_names=["estimate"],
        random_seed=rng.integers(2**32), quiet=True, compute_convergence_checks=False,
    )  # fmt: skip
    yield "Bayes", trace["posterior"]["estimate"].mean(("chain", "draw")).values, True


def correlations(covariance):
    return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))


def replicate(task):
    number, setting, replication, draws = task
    logging.getLogger("pymc").setLevel(logging.ERROR)
    rng = np.random.default_rng([number, replication])
    with _SHARED_MODELS:
        data, rows = simulate(setting, rng), []
        found = list(estimates(setting, data, rng, draws))
    for method, estimate, converged in found:
        row = {
            "method": method,
            "error": relative_error(estimate, data.truth),
            "converged": converged,
        }
        if setting.model == "normal":
            row["correlation error"] = np.linalg.norm(correlations(estimate) - data.truth)
        rows.append(setting._asdict() | row)
    return rows
