import loky
import pytest

from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered, run_in_worker
from tcgl_jax.errors import UnreadableVideoError
from tests.data_pipelines.faulty_jobs import wait_at_barrier, yield_integers


def test_imap_ordered_retries_a_crashed_job_without_duplicating_items(tmp_path):
    jobs = [(tmp_path / name,) for name in ("a", "crashes_once", "crashes", "b")]
    results = imap_ordered(yield_integers, jobs, max_workers=1)
    assert list(next(results)) == list(next(results)) == list(range(20))
    with pytest.raises(UnreadableVideoError, match="crashed"):
        list(next(results))
    assert [list(items) for items in results] == [list(range(20))]


def test_abandoned_job_does_not_leak_items_into_the_next(tmp_path):
    results = imap_ordered(yield_integers, [(tmp_path,)])
    assert next(next(results)) == 0
    results.close()
    assert run_in_worker(yield_integers, tmp_path) == list(range(20))


def test_imap_ordered_runs_jobs_with_large_outputs_concurrently(tmp_path, monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 4)
    results = imap_ordered(wait_at_barrier, [(tmp_path / str(index),) for index in range(4)])
    assert [list(items)[-1] for items in results] == [4] * 4


def test_idle_worker_takes_next_job_while_another_is_blocked(tmp_path, monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    # Job 0 waits for all four jobs, so the second worker must run the other three.
    jobs = [(tmp_path / str(index), 4 if index == 0 else 0) for index in range(4)]
    *_, arrival_count = next(imap_ordered(wait_at_barrier, jobs))
    assert arrival_count == 4
