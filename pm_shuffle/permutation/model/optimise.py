"""Maximise a smooth function many times over, as it changes a little each time.

SciPy's L-BFGS takes no preconditioner, and gives up where a trial point overflows.
"""

from collections.abc import Callable

import numpy as np

Smooth = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a value and its gradient
_MEMORY = 10
_MOST_CLIMBS, _CLIMBED = 30, 1e-4
_STEP, _NEAR_UNIT = 0.1, 4.0  # of a difference, in standard errors, and how far off those may be
_MOST_ROUNDS, _MOST_LENGTHS = 10, 16
_WHITE, _RESOLVED = 0.1, 1e-6  # the least curvature that ends the rounds, and that one can measure
_COLLINEAR = 1e13  # a condition number at which rounding passes for curvature


@np.errstate(all="ignore")
def maximise(
    function: Smooth,
    x: np.ndarray,
    root: np.ndarray | None,
    steps: int,
    tolerance: float,
    ceiling: float = np.inf,
) -> np.ndarray:
    """L-BFGS, until it expects to gain less than `tolerance`, or has passed `ceiling`.

    `root @ root.T` is a guess at the inverse of the negative Hessian.
    """
    value, gradient = function(x)
    memory: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(steps if np.isfinite(value) else 0):
        direction = _direction(gradient, memory, root)
        slope = gradient @ direction
        if value > ceiling or not slope > (2 * tolerance if memory or root is not None else 0):
            break
        for _ in range(40):
            new_value, new_gradient = function(x + direction)
            if new_value > value + 1e-4 * (gradient @ direction):
                break
            direction *= 0.3
        else:
            break
        if direction @ (gradient - new_gradient) > 0:
            memory = [*memory[1 - _MEMORY :], (direction, gradient - new_gradient)]
        x, value, gradient = x + direction, new_value, new_gradient
    return x


def climb(function: Smooth, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The maximum from a start at any distance, with `whiten`'s results there."""
    root, is_peak = whiten(function, x)
    for _ in range(_MOST_CLIMBS):
        before, x = function(x)[0], maximise(function, x, root, 15, _CLIMBED)
        if not function(x)[0] > before + 10 * _CLIMBED:
            break
        root, is_peak = whiten(function, x, root)
    return x, root, is_peak


def _direction(
    gradient: np.ndarray, memory: list[tuple[np.ndarray, np.ndarray]], root: np.ndarray | None
) -> np.ndarray:
    direction, shares = gradient.copy(), []
    for step, change in reversed(memory):
        shares.append(step @ direction / (step @ change))
        direction -= shares[-1] * change
    if root is not None:
        direction = root @ (direction @ root)
    elif memory:
        step, change = memory[-1]
        direction *= step @ change / (change @ change)
    else:
        direction /= np.linalg.norm(direction) or 1.0
    for (step, change), share in zip(memory, reversed(shares), strict=True):
        direction += (share - change @ direction / (step @ change)) * step
    return direction


def whiten(
    function: Smooth, x: np.ndarray, root: np.ndarray | None = None
) -> tuple[np.ndarray, bool]:
    """A root of the inverse Hessian's size, and whether the function curves down in all directions.

    The Hessian is only ever measured along the last `root`, where it is near the identity. So the
    result does not depend on the units or the origin of a covariate.
    """
    root = np.eye(len(x)) if root is None else root
    for _ in range(_MOST_ROUNDS if len(x) else 0):
        axes, changes = map(np.array, zip(*(_bend(function, x, a) for a in root.T), strict=True))
        hessian, is_flat = axes @ changes.T, ~changes.any(axis=1)
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 + np.diag(is_flat))
        whitened = axes.T @ (vectors / np.sqrt(np.maximum(abs(values), _RESOLVED)) @ vectors.T)
        if np.linalg.cond(whitened / _row_sizes(whitened)) > _COLLINEAR:
            break
        root = whitened
        if abs(values).min() > _WHITE:
            return root, values.min() > 0 and not is_flat.any()
    return root, len(x) == 0


@np.errstate(all="ignore")
def _bend(function: Smooth, x: np.ndarray, axis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axis at a length of about one standard error, and the gradient's fall along it."""
    length, short, long = 1.0, 0.0, np.inf
    for _ in range(_MOST_LENGTHS):
        step = _STEP * length * axis
        change = (function(x - step)[1] - function(x + step)[1]) / (2 * _STEP)
        bend = abs(length * axis @ change) if np.isfinite(change).all() else np.inf
        if 1 / _NEAR_UNIT < bend < _NEAR_UNIT:
            return length * axis, change
        short, long = (length, long) if bend < 1 else (short, length)
        length /= np.clip(np.sqrt(bend), 1e-3, 1e3)
        length = length if short < length < long else np.sqrt(short * long)
    return axis, np.zeros(len(x))


def _row_sizes(root: np.ndarray) -> np.ndarray:
    return abs(root).max(axis=1, keepdims=True, initial=0.0)


def coordinates(root: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Solve `root @ result = vectors`, whose rows may be in very different units."""
    sizes = _row_sizes(root)
    return np.linalg.solve(root / sizes, (vectors.T / sizes[:, 0]).T)
