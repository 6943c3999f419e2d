"""Fixtures for the tests of locks and atomic writes."""

import errno
import fcntl
from unittest import mock

import pytest

from tcgl_jax.utils import locking


@pytest.fixture(params=["ENOSYS", "ENOLCK", "node_local"])
def unreliable_locks(request, monkeypatch):
    """Makes `flock` fail as unsupported, or always succeed, as a node-local lock does for processes on other nodes."""
    error = None if request.param == "node_local" else OSError(getattr(errno, request.param), "No locks")
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=error))
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.01)
