"""Phases and horizons that are longer than the batches held in memory."""

import weakref

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from backflow.engine import witness
from backflow.vision import sampler

JOB = ("stage=init", "repeats=1", "break=[none,mean]", "metric=tv", "lag=1", "regime.lr=0.001")


def test_rows_and_curves_are_independent_of_chunk_sizes(run_job_in, tmp_path, monkeypatch):
    job = (*JOB, "regime.k=7", "horizon=6")
    expected = run_job_in(tmp_path / "whole", *job)
    monkeypatch.setattr(sampler, "CHUNK_STEPS", 3)
    monkeypatch.setattr(witness, "CACHED_FRESH_STEPS", 2)
    actual = run_job_in(tmp_path / "chunked", *job)
    for table in ("shards", "curves"):
        assert_frame_equal(*(pd.read_parquet(result.out / table) for result in (actual, expected)), check_exact=True)


@pytest.mark.parametrize("setting", ["regime.k", "horizon"])
def test_live_batch_count_is_independent_of_step_count(run_job_in, tmp_path, monkeypatch, setting):
    live_batches, counts, build_batches = weakref.WeakSet(), [], sampler.ImageDataset.build_batches

    def build_and_count(*arguments):
        batches = build_batches(*arguments)
        live_batches.update(images for images, _ in batches)
        counts.append(len(live_batches))
        return batches

    monkeypatch.setattr(sampler.ImageDataset, "build_batches", build_and_count)
    run_job_in(tmp_path, *JOB, f"{setting}=100")
    assert 16 <= max(counts) <= 32
