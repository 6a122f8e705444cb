"""Maximise a smooth function many times over, as it changes a little each time.

SciPy's L-BFGS takes no preconditioner, and gives up where a trial point overflows.
"""

from collections.abc import Callable

import numpy as np

Smooth = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a value and its gradient
_MEMORY = 10


def maximise(
    function: Smooth, x: np.ndarray, root: np.ndarray | None, steps: int, tolerance: float
) -> np.ndarray:
    """L-BFGS, until it expects to gain less than `tolerance`.

    `root @ root.T` is a guess at the inverse of the negative Hessian.
    """
    value, gradient = function(x)
    memory: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(steps if np.isfinite(value) else 0):
        direction = _direction(gradient, memory, root)
        slope = gradient @ direction
        if not slope > (2 * tolerance if memory or root is not None else 0):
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


def curvature(function: Smooth, x: np.ndarray, root: np.ndarray | None = None) -> np.ndarray:
    """The negative Hessian, by differences of the gradient on the scale that `root` suggests."""
    steps = 1e-7 * (1 + abs(x))
    if root is not None:
        steps = np.clip(1e-4 / np.linalg.norm(np.linalg.inv(root), axis=0), 1e-4 * steps, 1e-4)
    gradient = function(x)[1]
    rows = [
        (gradient - function(x + shift)[1]) / step
        for step, shift in zip(steps, np.diag(steps), strict=True)
    ]
    hessian = np.nan_to_num(np.array(rows).reshape(len(x), len(x)))
    return (hessian + hessian.T) / 2


def inverse_root(hessian: np.ndarray) -> np.ndarray:
    """A root of the inverse, made positive definite. Its columns stay close to the axes."""
    scale = 1 / np.sqrt(abs(np.diag(hessian)) + 1e-12)
    values, vectors = np.linalg.eigh(hessian * scale * scale[:, None])
    return scale[:, None] * vectors / np.sqrt(np.maximum(abs(values), 1e-10)) @ vectors.T
