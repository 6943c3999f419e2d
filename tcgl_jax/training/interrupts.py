"""Defers SIGINT (Ctrl-C) and SIGTERM, so that training can save a checkpoint before it exits."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Defers the first SIGINT or SIGTERM until the end of the block. A second signal takes effect immediately.

    Outside the main thread, where Python cannot install signal handlers, signals are not deferred.

    Yields:
        An event that is set when the first signal arrives.

    Raises:
        KeyboardInterrupt: At the end of the block, if a signal arrived.
    """
    interrupt_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    original_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers}

    def restore_handlers() -> None:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)

    def handle_first_signal(_signal_number: int, _frame: Any) -> None:
        interrupt_event.set()
        restore_handlers()

    for signal_number in signal_numbers:
        signal.signal(signal_number, handle_first_signal)
    try:
        yield interrupt_event
    finally:
        restore_handlers()
    if interrupt_event.is_set():
        raise KeyboardInterrupt
