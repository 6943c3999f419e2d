"""A `tcgl serve` subprocess, and an HTTP client for it."""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.request
from email.message import Message
from http import HTTPStatus
from typing import NamedTuple

from tests.support import REPOSITORY_ROOT

REQUEST_TIMEOUT_SECONDS = 120


class Response(NamedTuple):
    """An HTTP response, successful or not."""

    status: int
    content: bytes
    headers: Message


class ApiClient:
    """A client for one server process.

    Attributes:
        url: The URL that the server printed, including its token if it has one.
        origin: The scheme, host and port of `url`.
        process: The server's `subprocess.Popen`.
    """

    def __init__(self, url, process):
        self.url = url
        self.origin = url.partition("/?")[0].rstrip("/")
        self.process = process

    def request(self, path, body=None, **headers):
        """Sends a GET, or a POST of `body` as bytes or JSON. Underscores in header names become dashes."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers = {"content_type": "application/json"} | headers
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        request = urllib.request.Request(self.origin + path, body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Bypasses any configured proxy.
        try:
            with opener.open(request, timeout=REQUEST_TIMEOUT_SECONDS) as response:
                return Response(response.status, response.read(), response.headers)
        except urllib.error.HTTPError as error:
            return Response(error.code, error.read(), error.headers)

    def request_json(self, path, body=None, **headers):
        """Requests `/api/{path}`, asserts that it succeeds, and returns the parsed response."""
        response = self.request(f"/api/{path}", body, **headers)
        assert HTTPStatus(response.status).is_success, (response.status, response.content)
        return json.loads(response.content) if response.content else None

    def list_segments(self):
        return self.request_json("segments?limit=1000")["items"]

    def set_label(self, items, label):
        assignments = [
            {"video": item["video"], "start": item["start"], "end": item["end"], "label": label} for item in items
        ]
        self.request_json("labels", assignments)


@contextlib.contextmanager
def run_server(index, *flags):
    """Serves the `index` directory on a free loopback port, and yields an `ApiClient`."""
    command = [sys.executable, "-m", "tcgl_jax.cli", "serve", index, "--port", "0", *flags]
    with subprocess.Popen(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            yield ApiClient(url, process)
        finally:
            process.kill()
