import threading

import pytest

from tcgl_jax.runtime.batching import map_concurrently


def test_map_concurrently_overlaps_calls_and_preserves_order():
    later_call_started = threading.Event()

    def compute_square(value):
        if value == 1:
            assert later_call_started.wait(timeout=60)
        if value == 2:
            later_call_started.set()
        return value * value

    assert list(map_concurrently(compute_square, range(6))) == [0, 1, 4, 9, 16, 25]


def test_map_concurrently_propagates_errors_and_limits_read_ahead():
    values = iter(range(-3, 100))
    with pytest.raises(ZeroDivisionError):
        list(map_concurrently(lambda value: 1 / value, values))
    assert next(values) <= 3
