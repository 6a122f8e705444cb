"""CPU seconds of each kind of analysis by `adjust` and `learn_structure`, small and large."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

sys.path.insert(0, str(Path(__file__).parents[1]))

from measuring import in_new_process, option_parser, timed
from report import print_table
from shuffled_models import build

import pm_shuffle as pms

LINKED = [
    "Poisson", "logistic", "blocks of 4", "band", "sparse scores", "sensitivity, 4 rates",
    "mislinked", "false links", "rates in 20 blocks", "survey weights", "20 group effects", "Cox",
]  # fmt: skip
ANSWERS = ["ordinal", "wording", "blanks", "sampling weights", "continuous", "two groups"]
ITEMS = [f"q{index}" for index in range(18)]
FACTORS = {f"f{at}": ITEMS[6 * at : 6 * at + 6] for at in range(3)}


def unlinked(case, n, rng):
    """A model with no pairing, a fifth of whose outcomes are shuffled in 20 blocks."""
    X, group, order = rng.normal(size=(n, 5)), rng.integers(20, size=n), np.arange(n)
    for block in np.array_split(np.arange(n), 20):
        order[block[::5]] = rng.permutation(block[::5])
    signal = (X.sum(axis=1) / 2 + ("group" in case) * rng.normal(size=20)[group])[order]
    with pm.Model() as model:
        mean = pm.Data("X", X) @ pm.Normal("beta", 0, 5, shape=5)
        if case in ("Cox", "survey weights"):
            time = rng.exponential(np.exp(-signal))
            weights = None if case == "Cox" else rng.uniform(1, 3, n)
            pms.Cox("y", mean, time=time.clip(max=2), event=time < 2, weights=weights)
            return model
        if "group" in case:
            mean += pm.Normal("effect", 0, pm.HalfNormal("spread"), shape=20)[group]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=signal + rng.normal(size=n))
    return model


def linked_call(case, n, seed):
    adjust = partial(pms.adjust, random_seed=seed, progressbar=False)
    if case in LINKED[:5]:
        return partial(adjust, build(case, n, seed))
    if "sensitivity" in case:
        return partial(adjust(build("base", n, seed)).sensitivity, [0.05, 0.1, 0.2, 0.3])
    model = unlinked(case, n, np.random.default_rng(seed))
    options = {"mismatch_rate": 0.2, "false_links": case == "false links"}
    if "blocks" in case:
        options |= {"mismatch_rate": pm.Beta.dist(1, 4, size=20), "blocks": np.arange(n) * 20 // n}
    return lambda: adjust(pms.mislinked(model, "y", **options))


def answers_call(case, n, seed):
    """Three factors of six items, with a cross-loading and two edges."""
    rng = np.random.default_rng(seed)
    group, latent = (
        rng.integers(2, size=n),
        rng.multivariate_normal([0] * 3, 0.3 + 0.7 * np.eye(3), n),
    )
    signs = np.where((np.arange(18) % 3 == 2) & (case == "wording"), -1, 1)
    values = 0.65 * signs * latent.repeat(6, 1) + 0.75 * rng.normal(size=(n, 18))
    values[:, 0] += 0.35 * latent[:, 1]
    for pair in ([1, 7], [8, 14]):
        values[:, pair] += 0.5 * rng.normal(size=(n, 1))
    if case == "wording":
        values += 0.3 * rng.normal(size=(n, 1))
    if case == "two groups":
        values += np.outer(group, 0.3 + 0.4 * (np.arange(18) == 3))
    answers = pd.DataFrame(
        values if case == "continuous" else values.round().clip(-2, 2), columns=ITEMS
    )
    if case == "blanks":
        answers = answers.mask(rng.random(answers.shape) < 0.2)
    answers["group"] = group
    options = {
        "continuous": {"continuous": ITEMS},
        "two groups": {"group": "group"},
        "sampling weights": {"sampling_weights": rng.uniform(1, 3, n)},
    }.get(case, {})
    return partial(
        pms.learn_structure, answers, FACTORS, random_seed=seed, progressbar=False, **options
    )


def seconds(make_call, case, sizes, seeds):
    """The first call, which compiles or loads code, and then medians over new data sets."""
    row = {"case": case, "first call": timed(make_call(case, sizes[0], seeds[-1] + 1))[1]}
    for n in sizes:
        row[f"{n:,} rows"] = np.median([timed(make_call(case, n, seed))[1] for seed in seeds])
    return row


def main(argv=None):
    options = option_parser(__doc__).parse_args(argv)
    seeds = range(options.seed, options.seed + (1 if options.quick else options.runs))
    sizes = [400] if options.quick else [10**3, 10**5]
    for name, make_call, cases in [
        ("adjust", linked_call, LINKED),
        ("learn_structure", answers_call, ANSWERS),
    ]:
        cases = cases[-1:] if options.quick else cases
        print_table(name, [in_new_process(seconds, make_call, x, sizes, seeds) for x in cases], 2)


if __name__ == "__main__":
    main()
