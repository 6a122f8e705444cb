"""What the benchmarks share: their options, CPU time and peak memory."""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context, set_start_method


def option_parser(description):
    """Every script takes all of these, so that the one command can pass them on."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of the first data set")
    parser.add_argument("--runs", type=int, default=3)
    return parser


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def on_the_clock(function, *args, **kwargs):
    """Like `timed`, for a call that uses several cores."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def timed_chain(sample, draws, **options):
    """One chain under PyMC's own NUTS, and the CPU seconds of its draws after tuning."""
    stamps = []
    trace = sample(
        draws, chains=1, nuts_sampler="pymc", quiet=True, compute_convergence_checks=False,
        callback=lambda trace, draw: stamps.append(time.process_time()), **options,
    )  # fmt: skip
    return trace, stamps[-1] - stamps[-draws - 1]


def peak_megabytes(who=resource.RUSAGE_SELF):
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return round(resource.getrusage(who).ru_maxrss / unit)


def _forget_spawning():
    """A spawned process would spawn its own workers too, unlike a user's script."""
    set_start_method(None, force=True)


def in_new_process(function, *args):
    """So that peak memory and compile times are the call's own."""
    with ProcessPoolExecutor(1, get_context("spawn"), _forget_spawning) as pool:
        return pool.submit(function, *args).result()
