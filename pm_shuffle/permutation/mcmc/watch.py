"""Hold a chain's first draws against the model-free estimate, and say once if they disagree."""

import logging
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from weakref import finalize

import numpy as np

from pm_shuffle.permutation.graph.scorer import Point
from pm_shuffle.permutation.model.compiled import CompiledModel
from pm_shuffle.permutation.model_free.reference import disagreement

DRAWS = 50


class Watch:
    """Chains may run in other processes, so the one that speaks first takes away a file."""

    def __init__(self) -> None:
        self.token: Path | None = None
        with suppress(OSError), NamedTemporaryFile(prefix="pm_shuffle", delete=False) as file:
            self.token = Path(file.name)
            finalize(self, self.token.unlink, missing_ok=True)

    def judge(self, compiled: CompiledModel, figures: dict[str, float], total: Point) -> None:
        """`total` is a point whose continuous variables are sums of `DRAWS` draws."""
        mean = {each.name: np.asarray(total[each.name] / DRAWS) for each in compiled.continuous}
        if problem := disagreement(figures, compiled.scales.constrain({**total, **mean})):
            with suppress(FileNotFoundError):
                if self.token:
                    self.token.unlink()
                logging.getLogger("pymc").warning(problem)
