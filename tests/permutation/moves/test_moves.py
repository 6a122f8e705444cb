import numba
import numpy as np
import pytest
from numpy.random import default_rng
from scipy import sparse

import pm_shuffle as pms
from pm_shuffle.permutation.core.likelihood import FLAT, SIGNATURE, Likelihood
from pm_shuffle.permutation.moves import hamming, loop, looping, sweep
from pm_shuffle.permutation.moves.forward import prior_chain
from pm_shuffle.permutation.moves.neighbours import BATCH
from pm_shuffle.permutation.moves.sweep import Sweeper
from pm_shuffle.permutation.structures import from_table
from tests.permutation.reference import FALSE_ALARM, invariance_p_value, log_weights
from tests.permutation.small_priors import PRIORS, pairings_of


@numba.cfunc(SIGNATURE)
def _squared_error(y, x, bonus, rows, columns, found, count):
    for t in range(count):
        found[t] = -0.5 * (y[rows[t]] - x[columns[t]]) ** 2 + bonus[columns[t]]


def moves_for(name):
    if "matching" in name:
        return ["proposed", "loops", "forced_loops"]
    moves = ["proposed", "loops", "forced_loops", "blind"]
    if name == "no swap connects":
        return ["small_blocks", "loops", "forced_loops"]
    moves += ["small_blocks"] * ("blocks" in name or "by block" in name or "safe" in name)
    moves += ["windows"] * sweep.is_narrow_band(PRIORS[name][0]().owner.op.structure.scores)
    return [*moves, "neighbours"] + ["cycles"] * ("hamming" in name)


def set_up(name, moves, bonus=0.0, adjust=lambda sweeper: None):
    rng = np.random.default_rng(2)
    prior, matrix = PRIORS[name][0](), PRIORS[name][1]
    structure, gamma = prior.owner.op.structure, prior.owner.inputs[-1].data.copy()
    y, x = (rng.normal(0, 0.6, size=(size, 1)) for size in matrix.shape)
    # Every permutation uses column 2 once, so its bonus changes no probability.
    likelihood = Likelihood(_squared_error.address, y, x, bonus * (np.arange(len(x)) == 2))
    pairings = pairings_of(name)
    sweeper = Sweeper(structure.scores, moves)
    sweeper.repeats = 1  # many passes would hide a move behind its own equilibrium

    def move(pairing, tune=False):
        state = sweeper.sweep(pairing, gamma, likelihood, rng, tune)
        return state.pairing

    for _ in range(10):
        move(structure.reference, tune=True)
    adjust(sweeper)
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


@pytest.mark.parametrize(
    ("name", "moves", "bonus"),
    [
        ("band", ["windows"], 69.5),
        ("band", None, 5000.0),
        ("blocks", ["small_blocks"], 5000.0),
        ("hard table", None, 5000.0),
    ],
    ids=str,
)
def test_weights_too_extreme_for_plain_sums_keep_the_posterior(name, moves, bonus):
    assert invariance_p_value(*set_up(name, moves, bonus=bonus)) > FALSE_ALARM


@pytest.mark.parametrize("name", ["hard table", "no swap connects"])
def test_loops_without_a_cap_keep_the_posterior(name, monkeypatch):
    monkeypatch.setattr(looping, "_TANGLE", 0)
    monkeypatch.setattr(looping, "_LEAST_PAIRS", 0)
    assert invariance_p_value(*set_up(name, ["loops"])) > FALSE_ALARM


def test_a_draw_from_a_large_tangle_of_candidates_forgets_its_start():
    """A start of the best pairs and one of the worst must end with the same mean score."""
    n, rng = 100_000, default_rng(0)
    best, worst, *others = (rng.permutation(n).astype(np.int32) for _ in range(4))
    values = rng.normal([2, -1, 0, 0], 1, (n, 4)).ravel()
    places = np.arange(4 * n) // 4, np.column_stack([best, worst, *others]).ravel()
    table = sparse.csr_array((values, places), (n, n))
    scores = from_table(table, -np.inf).scores
    one, other = (
        table[np.arange(n), prior_chain(scores, start, np.ones(1), rng, 1)[0]]
        for start in (best, worst)
    )
    assert abs(one.mean() - other.mean()) < 4 * (one - other).std() / np.sqrt(n)


def as_in_a_large_file(width):
    """One round, in batches of `width`, on a copy that leaves out many of the rows at home."""

    def adjust(sweeper):
        sweeper.rounds, sweeper.reach = 1, 2 * width - 1
        sweeper.cycler.counts[:], sweeper.cycler.log_wanted[:], sweeper.cycler.typical = 99, 0, -0.5

    return adjust


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("name", ["hamming", "hamming by row"])
def test_batches_and_a_share_of_the_rows_keep_the_posterior(name, width, monkeypatch):
    monkeypatch.setattr(hamming, "_LEAST_WIDTH", 2)  # so that a width of 1 goes row by row
    moving = set_up(name, ["cycles"], adjust=as_in_a_large_file(width))
    assert invariance_p_value(*moving, draws=20_000) > FALSE_ALARM


def test_a_slightly_wrong_prior_is_caught():
    move, pairings, logs, rng = set_up("hamming", ["cycles"], adjust=as_in_a_large_file(2))
    logs = logs + 0.2 * (pairings == np.arange(6)).sum(axis=1)
    assert invariance_p_value(move, pairings, logs, rng, draws=20_000) < FALSE_ALARM


def test_under_a_strong_signal_rows_that_are_nearly_at_home_come_loose():
    """Their moves involve close neighbours alone, which a wide batch would bar."""
    n, rng = 4000, default_rng(0)
    structure = pms.HammingPermutation.dist(n, gamma=0.0).owner.op.structure
    x, gamma = rng.normal(0, 30, (n, 1)), np.log([0.8 * n])
    truth = structure.draw(rng, gamma, 1)[0]
    y = x[truth] + rng.normal(size=(n, 1))
    likelihood = Likelihood(_squared_error.address, y, x, np.zeros(n))
    sweeper, pairing = Sweeper(structure.scores), structure.reference
    for _ in range(150):
        pairing = sweeper.sweep(pairing, gamma, likelihood, rng, True).pairing
    assert ((y - x[pairing]) ** 2).mean() - ((y - x[truth]) ** 2).mean() < 4 * np.sqrt(2 / n)


def drift(prior, moves, noise=1.0, files=600):
    """How far a move shifts three statistics of a long pairing, in Monte Carlo errors.

    A pairing from the prior is an exact posterior draw for the outcomes that it generates.
    """
    structure, gamma = prior.owner.op.structure, prior.owner.inputs[-1].data.copy()
    rng, n = default_rng(5), structure.n
    x, sweeper, changes = rng.normal(0, 1.5, (n, 1)), Sweeper(structure.scores, moves), []
    for t, before in enumerate(structure.draw(rng, gamma, files + 10)):
        y = x[before] + noise * rng.normal(size=(n, 1))
        likelihood = Likelihood(_squared_error.address, y, x, np.zeros(n))
        after = sweeper.sweep(before, gamma, likelihood, rng, t < 10).pairing
        old, new = (
            [((y - x[p]) ** 2).sum(), (p != range(n)).sum(), abs(p - range(n)).sum()]
            for p in (before, after)
        )
        changes.append(np.subtract(new, old))
    changes = np.array(changes[10:])
    assert changes.any(axis=1).mean() > 0.5, "a move that stands still proves nothing"
    return abs(changes.mean(axis=0)) / (changes.std(axis=0) + 1e-9) * np.sqrt(files)


LONG = {
    "cycles": lambda: pms.HammingPermutation.dist(15 * BATCH, mismatch_rate=0.3),
    "neighbours": lambda: pms.BlockPermutation.dist([0] * 5 * BATCH),
    "windows": lambda: pms.BandedPermutation.dist(300, 3, scores=[0, -0.5, -1, -1]),
    "loops": lambda: pms.BandedPermutation.dist(300, 5),
}


@pytest.mark.parametrize("move", LONG)
def test_a_move_keeps_the_posterior_past_one_batch_and_one_window(move):
    assert drift(LONG[move](), [move]).max() < 4.5  # a false alarm in 50,000 runs
    assert drift(LONG[move](), [move], noise=1.1).max() > 4.5  # a slightly wrong law shows


def test_a_wide_band_does_not_weigh_all_its_pairs(monkeypatch):
    monkeypatch.setattr(loop, "balance_prices", lambda *args: pytest.fail("quadratic work"))
    structure = pms.BandedPermutation.dist(20_000, 2000).owner.op.structure
    state = Sweeper(structure.scores).sweep(
        structure.reference, np.ones(1), FLAT, default_rng(0), True
    )
    assert 0 < abs(state.pairing - structure.reference).max() <= 2000
