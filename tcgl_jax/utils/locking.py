"""Coordination between processes that share a directory.

A file system may have no locks (Lustre without `flock`, NFS without its lock daemon), or only node-local locks
(Lustre's `localflock`, NFS's `nolock`). `advisory_lock` is therefore only suitable for avoiding duplicate work.
For mutual exclusion, `exclusive_writer` also holds a lease, which needs no locks.
"""

import contextlib
import errno
import hashlib
import logging
import os
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_log = logging.getLogger(__name__)

LOCK_FILE_NAME = ".lock"
HEARTBEAT_SECONDS = 1.0
LEASE_TIMEOUT_SECONDS = 20.0
_LEASE_PREFIX = ".writer-"
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class LockHeldError(Exception):
    """Another process holds the lock or the lease."""


def _get_host_id() -> str:
    return hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]


def create_owner_id() -> str:
    """Returns a unique ID that encodes this host and process. `is_owner_dead` reads it from a file name."""
    return f"{_get_host_id()}-{os.getpid()}-{secrets.token_hex(4)}"


def is_owner_dead(path: Path) -> bool:
    """Returns whether the name of `path` has the owner ID of a process on this host that has exited."""
    match = re.search(rf"{_get_host_id()}-(?P<pid>\d+)-", path.name)
    if sys.platform == "win32" or not match:
        return False
    try:
        os.kill(int(match["pid"]), 0)  # Signal 0 only tests whether the process exists.
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def _acquire_lock(descriptor: int, blocking: bool) -> bool:
    """Locks the open file `descriptor`. Returns False if the file system does not support locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
    except BlockingIOError:
        raise LockHeldError from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        return False
    return True


@contextlib.contextmanager
def advisory_lock(path: Path, blocking: bool = True) -> Iterator[bool]:
    """Holds an exclusive lock on a file, if its file system supports locks.

    Args:
        path: The lock file, which is created if it does not exist.
        blocking: Whether to wait for another process to release the lock.

    Yields:
        Whether the file system supports locks.

    Raises:
        LockHeldError: If `blocking` is false and another process holds the lock.
    """
    with path.open("ab") as file:
        yield _acquire_lock(file.fileno(), blocking)


def lacks_record_locks(path: Path) -> bool:
    """Returns whether the file system of the file `path` rejects the POSIX record locks that SQLite needs.

    `path` must not be a database: closing a file releases all of this process's record locks on it.
    """
    if sys.platform == "win32":
        return False
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in _UNSUPPORTED_ERRNOS
    return False


def _read_heartbeat(lease: Path) -> float | None:
    """Returns the modification time of `lease` on its file system's clock, or None once it is released."""
    try:
        with lease.open("rb") as file:  # Unlike `stat`, `open` bypasses NFS's attribute cache.
            return os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return None


def _wait_for_expiry(lease: Path, current_time: float) -> None:
    """Removes another process's `lease` once it has expired, or raises `LockHeldError` if it is renewed first."""
    heartbeat = _read_heartbeat(lease)
    if heartbeat is not None and not is_owner_dead(lease):
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS - max(0, current_time - heartbeat)
        while time.monotonic() < deadline:
            latest_heartbeat = _read_heartbeat(lease)
            if latest_heartbeat is None:
                break
            if latest_heartbeat != heartbeat:
                raise LockHeldError
            time.sleep(HEARTBEAT_SECONDS / 10)
    lease.unlink(missing_ok=True)


def _renew_lease(lease: Path, stop_event: threading.Event) -> None:
    """Touches `lease` until `stop_event` is set. Exits the process if another one has taken over the directory."""
    while not stop_event.wait(HEARTBEAT_SECONDS):
        try:
            os.utime(lease)
        except FileNotFoundError:
            if any(lease.parent.glob(f"{_LEASE_PREFIX}*")):
                # This process was suspended past the timeout. A normal exit would flush stale writes.
                _log.error("error: Another process took over %s while this one was suspended.", lease.parent)
                os._exit(1)
        except OSError:
            continue  # The next heartbeat retries after a transient error.


@contextlib.contextmanager
def exclusive_writer(directory: Path) -> Iterator[None]:
    """Makes this process the only writer of `directory`, on any file system.

    Each writer creates its lease file before it lists the other leases, so of two concurrent writers at least one
    detects the other. The lease of an unresponsive host expires `LEASE_TIMEOUT_SECONDS` after its last heartbeat, and
    this call waits until then.

    Raises:
        LockHeldError: If another process is writing to `directory`.
    """
    with advisory_lock(directory / LOCK_FILE_NAME, blocking=False):
        lease = directory / f"{_LEASE_PREFIX}{create_owner_id()}"
        lease.touch()
        stop_event = threading.Event()
        heartbeat_thread = threading.Thread(target=_renew_lease, args=(lease, stop_event), daemon=True)
        heartbeat_thread.start()
        try:
            for other_lease in sorted(set(directory.glob(f"{_LEASE_PREFIX}*")) - {lease}):
                _wait_for_expiry(other_lease, current_time=lease.stat().st_mtime)
            yield
        finally:
            stop_event.set()
            heartbeat_thread.join()
            lease.unlink(missing_ok=True)
