"""Runs decoding jobs in worker processes, to use all cores and to limit a crash or a hang to one file.

A job is a call `function(*arguments, threads=N)` of a module-level generator function whose first argument is a video.
`concurrent.futures` is unsuitable: a future cannot stream a long video, and a broken pool does not tell which job
crashed it.
"""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import loky

from tcgl_jax.data_pipelines.video.worker import JobArguments, Worker
from tcgl_jax.errors import UnreadableVideoError

_QUEUE_SIZE_PER_WORKER = 8
_POLL_INTERVAL_SECONDS = 0.05
# A job is retried after its worker dies, because the cause may be the system or an earlier job.
_MAX_ATTEMPTS = 2


class JobFinished(NamedTuple):
    """The last message of a job.

    Attributes:
        error: None on success. Otherwise the items that the job has yielded must be discarded.
    """

    error: UnreadableVideoError | None


class _PoolClosedError(Exception):
    """Stops a dispatcher thread after the pool is closed."""


class _WorkerPool:
    """Runs jobs with one dispatcher thread per worker, which takes the next job as soon as its worker is free.

    Attributes:
        messages: A bounded queue of `(job_index, message)`. Each job's last message is an exception.
    """

    def __init__(
        self, function: Callable[..., Any], jobs: Sequence[JobArguments], worker_count: int, threads_per_worker: int
    ) -> None:
        self.messages = queue.Queue[tuple[int, Any]](_QUEUE_SIZE_PER_WORKER * worker_count)
        self._function = function
        self._jobs = jobs
        self._threads_per_worker = threads_per_worker
        self._pending_job_indices = iter(range(len(jobs)))
        self._busy_workers: set[Worker] = set()
        self._is_closed = False
        self._lock = threading.Lock()
        for _ in range(worker_count):
            threading.Thread(target=self._dispatch_jobs, daemon=True).start()

    def _put_message(self, job_index: int, message: Any) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Full):
                self.messages.put((job_index, message), timeout=_POLL_INTERVAL_SECONDS)
                return
        raise _PoolClosedError

    def _attempt_job(self, arguments: JobArguments) -> Generator[Any]:
        """Yields a job's messages, including the exception that ends it. Raises `EOFError` if the worker dies."""
        with self._lock:
            if self._is_closed:
                raise _PoolClosedError
            worker = Worker.acquire()
            self._busy_workers.add(worker)
        is_finished = False
        try:
            worker.submit_job(self._function, arguments, self._threads_per_worker)
            message = worker.receive_message()
            while not isinstance(message, Exception):
                yield message
                message = worker.receive_message()
            is_finished = True
        finally:
            with self._lock:
                self._busy_workers.remove(worker)
                if is_finished and not self._is_closed:
                    worker.release()
                else:
                    worker.close()
        yield message

    def _run_job(self, job_index: int) -> None:
        """Forwards a job's messages to the queue. A retry skips those that an earlier attempt forwarded."""
        arguments = self._jobs[job_index]
        forwarded_count = 0
        for _ in range(_MAX_ATTEMPTS):
            try:
                with contextlib.closing(self._attempt_job(arguments)) as messages:
                    for received_count, message in enumerate(messages, start=1):
                        if received_count > forwarded_count or isinstance(message, Exception):
                            forwarded_count = received_count
                            self._put_message(job_index, message)
                return
            except EOFError as error:
                crash_error = UnreadableVideoError(arguments[0], str(error))
        self._put_message(job_index, crash_error)

    def _dispatch_jobs(self) -> None:
        with contextlib.suppress(_PoolClosedError):
            for job_index in self._pending_job_indices:
                try:
                    self._run_job(job_index)
                except Exception as error:
                    self._put_message(job_index, error)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._busy_workers:
                worker.kill()


def imap_unordered[T](
    function: Callable[..., Iterable[T]], jobs: Sequence[JobArguments], max_workers: int = 64
) -> Generator[tuple[int, T | JobFinished]]:
    """Runs jobs in parallel and streams their items as they arrive.

    Log records from the workers are logged in this process. Closing the generator kills the running jobs.

    Args:
        function: The job function.
        jobs: The arguments of each call.
        max_workers: An upper bound on the number of processes, which is also limited by the number of cores.

    Yields:
        `(job_index, item)` for every item of a job in order, then `(job_index, JobFinished)`. Jobs are interleaved.

    Raises:
        Exception: Whatever a job raises, except `UnreadableVideoError`, which is reported in `JobFinished`.
    """
    if not jobs:
        return
    core_count = loky.cpu_count()
    worker_count = min(core_count, len(jobs), max_workers)
    unfinished_count = len(jobs)
    logged_texts: set[str] = set()
    with contextlib.closing(_WorkerPool(function, jobs, worker_count, core_count // worker_count)) as pool:
        while unfinished_count:
            job_index, message = pool.messages.get()
            if isinstance(message, logging.LogRecord):
                text = message.getMessage()
                if text not in logged_texts:  # A job that decodes its file twice repeats its warnings.
                    logged_texts.add(text)
                    logging.getLogger(message.name).log(message.levelno, "%s", text)
            elif isinstance(message, StopIteration):
                unfinished_count -= 1
                yield job_index, JobFinished(None)
            elif isinstance(message, UnreadableVideoError):
                unfinished_count -= 1
                video = jobs[job_index][0]  # As the caller named it. The worker's error has an absolute path.
                yield job_index, JobFinished(UnreadableVideoError(video, message.reason))
            elif isinstance(message, Exception):
                raise message
            else:
                yield job_index, message


def reorder_by_index[T](indexed_values: Iterable[tuple[int, T]]) -> Iterator[T]:
    """Yields the values of `(index, value)` pairs in index order from 0, each as soon as its predecessors arrive."""
    buffered_values = {}
    next_index = 0
    for index, value in indexed_values:
        buffered_values[index] = value
        while next_index in buffered_values:
            yield buffered_values.pop(next_index)
            next_index += 1


def _replay_job[T](items: list[T], error: Exception | None) -> Iterator[T]:
    yield from items
    if error:
        raise error


def _group_by_job[T](messages: Iterable[tuple[int, T | JobFinished]]) -> Iterator[tuple[int, Iterator[T]]]:
    """Yields each job's index and items when the job finishes."""
    items_by_job: dict[int, list[T]] = {}
    for job_index, message in messages:
        if isinstance(message, JobFinished):
            yield job_index, _replay_job(items_by_job.pop(job_index, []), message.error)
        else:
            items_by_job.setdefault(job_index, []).append(message)


def imap_ordered[T](
    function: Callable[..., Iterable[T]], jobs: Sequence[JobArguments], max_workers: int = 64
) -> Generator[Iterator[T]]:
    """Runs jobs in parallel and returns their results in job order.

    Items are buffered until all earlier jobs have finished, so they should be small.

    Args:
        function: The job function.
        jobs: The arguments of each call.
        max_workers: An upper bound on the number of processes, which is also limited by the number of cores.

    Yields:
        An iterator over each job's items. It raises `UnreadableVideoError` if the job's video is unreadable, or crashes
        or hangs the decoder.
    """
    with contextlib.closing(imap_unordered(function, jobs, max_workers)) as messages:
        yield from reorder_by_index(_group_by_job(messages))


def run_in_worker[T](function: Callable[..., Iterable[T]], *arguments: Any) -> list[T]:
    """Runs one job in a worker process and returns its items, or raises `UnreadableVideoError`."""
    return [item for items in imap_ordered(function, [arguments]) for item in items]
