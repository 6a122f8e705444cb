"""Lahiri and Larsen's estimate: each outcome against the prior's mean of its predictions.

It serves where the link probabilities cannot be inverted. It needs the outcome's mean to be right,
but not the rest of its law.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy import sparse

from pm_shuffle.permutation.core.assignment import entry_rows
from pm_shuffle.permutation.core.likelihood import FLAT
from pm_shuffle.permutation.graph.scorer import PointFunction
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model.objective import Objective
from pm_shuffle.permutation.model_free.analysis import (
    Analysis,
    Estimate,
    Pairs,
    differences,
    unit_numbers,
)
from pm_shuffle.permutation.model_free.partners import Partners, chances
from pm_shuffle.permutation.moves.neighbours import similarity_key
from pm_shuffle.permutation.moves.sweep import Sweeper, is_blockwise
from pm_shuffle.permutation.outcomes.cox import CoxRV

_COLUMNS, _SHARES = "likely columns", "their shares"
_STAND_INS = 20
_MOST_COLUMNS = 64  # a mean over more says next to nothing
_ROWS_DRAWN, _LEAST_DRAWS, _MOST_DRAWS = 2e6, 20, 400
_LEAST_BLOCKS, _RUN = 15, 10  # to take each as a unit; or else the rows in one


def fit_means(
    model: pm.Model, analysis: Analysis, gamma: np.ndarray, rng: np.random.Generator
) -> Estimate | None:
    """None if the prior leaves no such check, or the likelihood has no parameters to average."""
    terms = _averaged_terms(model, model[analysis.name], analysis.structure.n)
    tables = _link_tables(analysis, gamma, rng) if terms else []
    if not tables or (tables[0].weights ** 2).sum(axis=0).mean() < 0.5 / _MOST_COLUMNS:
        return None
    compiled, structure = analysis.compiled, analysis.structure
    pairing = model.rvs_to_values[model[analysis.name]]
    others = [each for each in compiled.other_terms if pairing not in ancestors([each])]
    whole = Objective(others + terms, compiled.log_jacobian, [], compiled.continuous, compiled.mode)
    objective = whole.over(analysis.layout.places, analysis.start, jacobian=True)
    points = [{_COLUMNS: each.columns, _SHARES: each.weights} for each in tables]
    function, *halves = (analysis.along(objective, each) for each in points)
    u, root, is_peak = optimise.climb(function, np.zeros(analysis.size))
    if not is_peak:
        return None

    by_row = PointFunction(
        [sum(x.reshape((structure.n, -1)).sum(1) for x in terms)], "FAST_COMPILE"
    )
    block = structure.scores.block
    is_split = np.bincount(block).max() * _LEAST_BLOCKS <= structure.n
    units = unit_numbers(block if is_split else structure.identity // _RUN)
    gradients = differences(
        lambda u: np.bincount(units, by_row(analysis.point(u) | points[0])[0]), u, root
    )
    estimate = analysis.estimate(u, gradients, -np.linalg.inv(root @ root.T))
    estimate = estimate._replace(clean=0 * estimate.clean)  # unknown, but far smaller
    if not halves:
        return estimate
    # Drawn probabilities blur the predictions, and half as many draws blur them twice as much.
    blur = np.mean([optimise.maximise(each, u, root, 30, 1e-3) for each in halves], axis=0) - u
    return estimate._replace(u=u - blur, influence=np.vstack([estimate.influence, blur / 2]))


def _averaged_terms(model: pm.Model, pairing: TensorVariable, n: int) -> list[TensorVariable]:
    """The outcomes' log densities, with each parameter of their laws averaged over columns."""
    columns = pt.tensor(_COLUMNS, dtype="int32", shape=(None, n))
    shares, value = (
        pt.tensor(_SHARES, dtype="float64", shape=(None, n)),
        model.rvs_to_values[pairing],
    )
    point, terms = model.initial_point(0), []

    def averaged(parameter: Any) -> Any:
        if value not in ancestors([parameter]):
            return parameter
        shape = model.compile_fn(
            parameter.shape, inputs=model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
        )(point)
        if parameter.dtype != "float64" or shape[:1].tolist() != [n]:
            raise NotImplementedError
        each = vectorize_graph(parameter, {value: columns})
        return (pt.shape_padright(shares, each.ndim - 2) * each).sum(axis=0)

    for variable in [*model.basic_RVs, *model.potentials]:
        if pairing not in ancestors(variable.owner.inputs, blockers=model.basic_RVs):
            continue
        if isinstance(variable.owner.op, CoxRV):  # the mean of hazards is not a mixture's hazard
            return []
        if variable not in model.observed_RVs or pm.pytensorf.rvs_in_graph(
            inputs := model.replace_rvs_by_values(variable.owner.inputs)
        ):
            return []
        try:
            outcome = variable.owner.op.make_node(*map(averaged, inputs)).outputs[variable.index]
            terms.append(pm.logp(outcome, model.rvs_to_values[variable]))
        except (NotImplementedError, TypeError):
            return []
    return terms


def _link_tables(analysis: Analysis, gamma: np.ndarray, rng: np.random.Generator) -> list[Pairs]:
    """The prior's link probabilities. If they are counted from draws, each half's follow."""
    structure = analysis.structure
    if is_blockwise(structure.scores):
        partners = Partners(analysis, _MOST_COLUMNS, rng)
        rates = structure.rates(gamma) if hasattr(structure, "rates") else np.ones(structure.n)
        redrawn, draw = chances(structure, rates)
        return [partners.pairs(1 - redrawn, redrawn * partners.shares * draw[partners.columns[1:]])]
    count = int(np.clip(_ROWS_DRAWN / structure.n, _LEAST_DRAWS, _MOST_DRAWS))
    if structure.why_inexact:  # a chain's draws need not be independent here
        sweeper, path = Sweeper(structure.scores), [structure.partners(structure.reference)]
        for t in range(-_LEAST_DRAWS, count):
            path.append(sweeper.sweep(path[-1], gamma, FLAT, rng, t < 0).pairing)
        drawn = np.array(path[-count:])
    else:
        drawn = structure.partners(structure.draw(rng, gamma, count))
    if structure.pool:  # a few evenly spread stand-ins have the mean of them all
        features = analysis.likelihood(np.zeros(analysis.size)).columns
        places = (rng.permutation(count) % _STAND_INS + 0.5) / _STAND_INS * structure.columns
        stand_ins = np.argsort(similarity_key(features, rng))[places.astype(int)]
        drawn = np.where(drawn == structure.no_partner, stand_ins[:, None], drawn)
    return [_tally(each) for each in (drawn, *np.array_split(drawn, 2))]


def _tally(drawn: np.ndarray) -> Pairs:
    rows = np.tile(np.arange(drawn.shape[1]), len(drawn))
    table = sparse.csr_array((np.full(drawn.size, 1 / len(drawn)), (rows, drawn.ravel())))
    rows = entry_rows(table)
    layers = np.arange(table.nnz) - table.indptr[rows]
    columns = np.tile(drawn[0], (layers.max() + 1, 1)).astype(np.int32)
    weights = np.zeros(columns.shape)
    columns[layers, rows], weights[layers, rows] = table.indices, table.data
    return Pairs(columns, weights)
