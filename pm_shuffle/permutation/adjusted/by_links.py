"""The adjustment for priors without a rate: the exact fit, held against the prior's means."""

from collections.abc import Collection

import numpy as np
from pymc import Model

from pm_shuffle.permutation.adjusted.blend import blend, parts
from pm_shuffle.permutation.adjusted.draws import DRAWS, Answer, noise
from pm_shuffle.permutation.checks.diagnostics import diagnose
from pm_shuffle.permutation.em.fit import fit_exactly
from pm_shuffle.permutation.mcmc.sampling import sample
from pm_shuffle.permutation.model import optimise
from pm_shuffle.permutation.model_free.analysis import Analysis, Estimate
from pm_shuffle.permutation.model_free.means import fit_means

_MOST_R_HAT = 1.05
_NO_CHECK = "Nothing checks it: this prior's means say nothing, or the likelihood has none."
_MEANS_ALONE = (
    "This prior leaves only the outcomes' means as a check, and the rest of the slopes' weight is "
    "theirs. Scales rest on the model wholly."
)


def by_links(
    model: Model, analysis: Analysis, scales: Collection[str], rng: np.random.Generator
) -> Answer:
    exact = _sampled(model, analysis, rng) if scales else _maximised(model, rng)
    analysis.start |= {k: x for k, x in exact.point.items() if k in {*scales, *analysis.rate_names}}
    free = fit_means(model, analysis, analysis.scorer(analysis.start)[1], rng)
    if free is None:
        return exact._replace(notes=(_NO_CHECK,))
    layout = analysis.layout
    x = np.hstack([exact.draws[name].reshape(len(exact.draws[name]), -1) for name in layout.places])
    u = optimise.coordinates(analysis.basis, (x - analysis.origin).T).T
    centre = optimise.coordinates(analysis.basis, layout.pack(exact.point) - analysis.origin)
    own = (u - u.mean(axis=0)) / np.sqrt(len(u))
    # If the model is true, the means' error is the exact fit's plus noise of their own.
    extra = noise(rng, free.covariance - own.T @ own) / np.sqrt(DRAWS)
    sharp = Estimate(centre, np.vstack([own, 0 * extra]), free.clean)
    found = blend(free._replace(influence=np.vstack([own, extra])), sharp, parts(analysis)[:1], 1.0)
    slopes = parts(analysis)[0] @ parts(analysis)[0].T
    shift, wider = slopes @ (found.u - centre), slopes @ (found.covariance - own.T @ own) @ slopes
    u += shift + noise(rng, wider, len(u))
    return exact._replace(
        point=analysis.point(centre + shift),
        draws=exact.draws | layout.unpack_all(analysis.origin + u @ analysis.basis.T),
        model_share=found.model_share,
        notes=(_MEANS_ALONE,),
    )


def _maximised(model: Model, rng: np.random.Generator) -> Answer:
    fit, normal = fit_exactly(model, rng)
    if not np.isfinite(normal.root).all():
        raise ValueError(
            "The model's likelihood has no clear maximum under this prior, so the file says too "
            "little for `adjust`. Use pm.sample."
        )
    x = normal.x + noise(rng, np.eye(len(normal.x))) @ normal.root.T
    point = {**normal.point, **normal.layout.unpack(normal.x)}
    return Answer(point, normal.layout.unpack_all(x), 1.0, fit.converged)


def _sampled(model: Model, analysis: Analysis, rng: np.random.Generator) -> Answer:
    """Group effects with a learned scale have no useful maximum."""
    options = {"progressbar": False, "quiet": True, "idata_kwargs": {"include_transformed": True}}
    trace = sample(500, tune=500, chains=4, cores=1, model=model, random_seed=rng, **options)
    posterior = trace["posterior"]
    draws = {x.name: np.concatenate(posterior[x.name].values) for x in analysis.compiled.continuous}
    point = analysis.start | {name: np.asarray(x.mean(axis=0)) for name, x in draws.items()}
    return Answer(point, draws, 1.0, not diagnose(trace).table["r_hat"].max() > _MOST_R_HAT)
