"""A timer that terminates a worker process whose decoder has hung.

It uses `faulthandler`, whose timer runs in a C thread and so fires even if the hung code holds the GIL. The process
then exits with `TIMEOUT_EXIT_CODE`.
"""

import faulthandler
import os
import time

TIMEOUT_EXIT_CODE = 1
# Rearming restarts a thread, so it is rate-limited to this many times per timeout period.
_MAX_RESETS_PER_TIMEOUT = 50

_timeout_seconds = 0.0
_parent_pid = 0
_last_reset_time = 0.0
_devnull_descriptor = -1


def start_timer(timeout_seconds: float) -> None:
    """Enables the watchdog in this process, which must then call `reset_timer` within every `timeout_seconds`."""
    global _timeout_seconds, _parent_pid, _devnull_descriptor
    _timeout_seconds = timeout_seconds
    _parent_pid = os.getppid()
    if _devnull_descriptor < 0:
        _devnull_descriptor = os.open(os.devnull, os.O_WRONLY)
    pause_timer()
    reset_timer()


def reset_timer() -> None:
    """Restarts the countdown, and exits if the parent process has died. It does nothing before `start_timer`."""
    global _last_reset_time
    if _timeout_seconds and time.monotonic() - _last_reset_time > _timeout_seconds / _MAX_RESETS_PER_TIMEOUT:
        if os.getppid() != _parent_pid:
            os._exit(0)
        _last_reset_time = time.monotonic()
        faulthandler.dump_traceback_later(_timeout_seconds, file=_devnull_descriptor, exit=True)


def pause_timer() -> None:
    """Stops the countdown until the next `reset_timer`."""
    global _last_reset_time
    _last_reset_time = -_timeout_seconds  # So that the rate limit does not skip the next reset.
    faulthandler.cancel_dump_traceback_later()
