"""CPU time and peak memory."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context, set_start_method


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def on_the_clock(function, *args, **kwargs):
    """Like `timed`, for a call that uses several cores."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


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
