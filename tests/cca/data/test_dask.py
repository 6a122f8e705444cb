import os
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from pm_shuffle import learn_structure
from tests.cca.designs import FACTORS, assert_same_fit


@pytest.fixture
def in_this_process():
    with dask.config.set(scheduler="synchronous"):
        yield


def test_partitions_give_the_fit_and_scores_of_the_whole(answers, in_this_process):
    # Sorted rows make an item constant in a partition, and the filter empties the first one.
    data = answers.sort_values("a", ignore_index=True).assign(
        row=answers.index, w=1 + answers.index % 3
    )
    data["b"] = data["b"].map({0: "no", 1: "yes"}).mask(data.index % 7 == 0)
    frame = dd.from_pandas(data, npartitions=8)
    frame, data = frame[frame["row"] >= 500], data[500:]
    fit = learn_structure(frame, FACTORS, sampling_weights="w")
    assert_same_fit(learn_structure(data, FACTORS, sampling_weights="w"), fit)
    scores = fit.embed(frame)
    assert isinstance(scores, dd.DataFrame) and scores.npartitions == 8
    pd.testing.assert_frame_equal(scores.compute(), fit.embed(data))


def test_what_needs_the_rows_in_memory_is_refused(answers):
    frame = dd.from_pandas(answers, npartitions=2)
    with pytest.raises(ValueError, match="needs the rows in memory"):
        learn_structure(frame, FACTORS, method="latent")
    with pytest.raises(ValueError, match="weights must be the name of a column"):
        learn_structure(frame, FACTORS, weights=np.ones(len(answers)))


def read_part(path, fuse):
    """Read a partition. The worker that meets an armed fuse in the third one dies there."""
    if path.endswith("2.csv") and fuse.exists():
        reads_left = int(fuse.read_text())
        fuse.write_text(str(reads_left - 1))
        if reads_left == 0:
            fuse.with_suffix(".victim").write_text(str(os.getpid()))
            os._exit(1)
    Path(f"{fuse}.reader{os.getpid()}").touch()
    return pd.read_csv(path, index_col=0)


@pytest.mark.slow
def test_a_cluster_survives_the_death_of_a_worker(answers, fit, tmp_path):
    paths, fuse = [str(tmp_path / f"{index}.csv") for index in range(8)], tmp_path / "fuse"
    for index, path in enumerate(paths):
        answers[500 * index : 500 * (index + 1)].to_csv(path)
    frame = dd.from_map(read_part, paths, args=[fuse], meta=answers.head(0))
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster),
    ):
        # The first pass finds the levels, and the second counts the pairs.
        fuse.write_text("1")
        assert_same_fit(fit, learn_structure(frame, FACTORS))
        first_victim = fuse.with_suffix(".victim").read_text()
        fuse.write_text("0")
        pd.testing.assert_frame_equal(fit.embed(frame).compute(), fit.embed(answers))
    assert fuse.with_suffix(".victim").read_text() != first_victim
    assert not Path(f"{fuse}.reader{os.getpid()}").exists()
