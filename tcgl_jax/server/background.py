"""Background jobs that outlive the request that starts them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Calls `function` on a daemon thread, which, unlike an executor's thread, does not block the process's exit."""
    future = Future[T]()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


class CachedJob[T]:
    """A background job whose result is cached for one version of its input. Errors are not cached.

    Args:
        function: Computes the result.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._future: Future[T] | None = None
        self._version: object = None

    def poll_result(self, version: object) -> T | None:
        """Starts the job unless it is running or its result is cached, and returns without waiting for it.

        Args:
            version: Any value that changes whenever the job's input does.

        Returns:
            The result, or None while the job is running.

        Raises:
            Exception: The job's error, if it failed. The next call restarts the job.
        """
        with self._lock:
            if not self._future or (self._future.done() and self._version != version):
                self._future = run_in_background(self._function)
                self._version = version
            future = self._future
            if not future.done():
                return None
            if future.exception():
                self._future = None
        return future.result()
