from types import FunctionType

import numba
import numpy as np
import pytest

from pm_shuffle.permutation.arrays import sweep
from pm_shuffle.permutation.arrays.kernels import inline
from pm_shuffle.permutation.arrays.likelihood import SIGNATURE, Likelihood
from pm_shuffle.permutation.arrays.moves.exchange import exchange
from pm_shuffle.permutation.arrays.sweep import Sweeper
from tests.permutation.priors import PRIORS, pairings_of
from tests.permutation.reference import FALSE_ALARM, invariance_p_value, log_weights


@numba.cfunc(SIGNATURE)
def _squared_error(row, column, parameters):
    return -0.5 * (row[0] - column[0]) ** 2


def moves_for(name):
    if "matching" in name:
        return ["proposed", "loops", "forced_loops"]
    moves = ["proposed", "loops", "forced_loops", "blind"]
    if name == "no swap connects":
        return ["small_blocks", "loops", "forced_loops"]
    moves += ["small_blocks"] * ("blocks" in name or "by block" in name or "safe" in name)
    return [*moves, "neighbours"] + ["cycles"] * ("hamming" in name)


def set_up(name, moves, grain=1):
    rng = np.random.default_rng(2)
    prior, matrix = PRIORS[name][0](), PRIORS[name][1]
    structure, gamma = prior.owner.op.structure, prior.owner.inputs[-1].data.copy()
    y, x = (rng.normal(0, 0.6, size=(size, 1)) for size in matrix.shape)
    likelihood = Likelihood(_squared_error.address, y, x, np.empty(0))
    pairings = pairings_of(name)
    sweeper = Sweeper(structure.scores, moves)
    sweeper.repeats = 1  # many passes would hide a move behind its own equilibrium

    def move(pairing, tune=False):
        state = sweeper.sweep(pairing, gamma, likelihood, rng, tune)
        return state.pairing

    for _ in range(10):
        move(structure.reference, tune=True)
    sweeper.grain = grain
    return move, pairings, log_weights(pairings, matrix - 0.5 * (y - x.T) ** 2), rng


@pytest.mark.parametrize(
    ("name", "moves"),
    [(name, [move]) for name in PRIORS for move in moves_for(name)]
    + [(name, None) for name in PRIORS],
    ids=str,
)
def test_a_move_keeps_the_posterior(name, moves):
    assert invariance_p_value(*set_up(name, moves)) > FALSE_ALARM


@pytest.mark.parametrize("name", PRIORS)
def test_default_moves_reach_every_likely_pairing(name):
    move, pairings, logs, _ = set_up(name, None)
    pairing, seen = pairings[np.argmax(logs)], set()
    for _ in range(8000):
        pairing = move(pairing)
        seen.add(tuple(pairing))
    likely = pairings[np.exp(logs - np.logaddexp.reduce(logs)) > 0.004]
    assert len(likely) > 1
    assert set(map(tuple, likely)) <= seen


@pytest.mark.parametrize("grain", [2, 4])
def test_rounding_the_choices_of_a_large_file_keeps_the_posterior(grain):
    assert invariance_p_value(*set_up("hamming", ["cycles"], grain), draws=10_000) > FALSE_ALARM


def test_a_wrong_acceptance_ratio_is_caught(monkeypatch):
    @inline
    def no_hastings_factor(state, likelihood, row, other, log_ratio, factor):
        return exchange(state, likelihood, row, other, log_ratio, min(factor, 1.0))

    right = sweep.cycle_moves.py_func
    wrong = FunctionType(right.__code__, right.__globals__ | {"exchange": no_hastings_factor})
    monkeypatch.setattr(sweep, "cycle_moves", numba.njit(wrong))
    assert invariance_p_value(*set_up("hamming", ["cycles"])) < FALSE_ALARM
