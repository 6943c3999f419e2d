"""A local fake of Google Cloud Storage's JSON API, with one bucket and the operations of gcsfs and TensorStore."""

import email
import itertools
import json
import re
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

_ROUTE_PATTERN = re.compile(
    r"(?:/upload|/download)?/storage/v1/b/bucket(?P<objects>/o)?/?(?P<name>[^/]*)(?:/moveTo/o/(?P<destination>.*))?"
)
_UPDATE_TIME = "2026-01-01T00:00:00.000Z"


class _Response(NamedTuple):
    """An HTTP response. A `body` that is a dictionary is sent as JSON."""

    status: int
    body: bytes | dict = b""
    headers: dict | None = None


_NOT_FOUND = _Response(HTTPStatus.NOT_FOUND, {"error": {"code": 404, "message": "Not Found"}})


class FakeGcsServer(ThreadingHTTPServer):
    """Serves `gs://bucket` on a free loopback port.

    Attributes:
        address: The server's `HOST:PORT`.
        objects: The content of each object, by name.
        generations: The version number of each object, by name.
        resumable_uploads: The object name and the bytes received so far, by upload ID.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects = {}
        self.generations = {}
        self.resumable_uploads = {}
        self.lock = threading.Lock()
        self.id_counter = itertools.count(1)

    def handle_error(self, request, client_address):
        """Ignores errors, because clients close the connections of requests that they no longer need."""

    def get_metadata(self, name):
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "updated": _UPDATE_TIME,
            "size": str(len(self.objects[name])),
            "generation": str(self.generations[name]),
        }

    def put_object(self, name, content):
        """Stores an object, and returns its metadata."""
        self.objects[name] = content
        self.generations[name] = next(self.id_counter)
        return self.get_metadata(name)

    def list_objects(self, query):
        prefix = query.get("prefix", "")
        delimiter = query.get("delimiter", "")
        names = [name for name in self.objects if name.startswith(prefix) and name >= query.get("startOffset", "")]
        items = []
        directories = set()
        for name in sorted(names):
            if delimiter and delimiter in name.removeprefix(prefix):
                directories.add(name[: name.index(delimiter, len(prefix)) + 1])
            else:
                items.append(self.get_metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(directories)}


class _RequestHandler(BaseHTTPRequestHandler):
    server: FakeGcsServer

    def log_message(self, *_):
        pass

    def _handle_request(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            response = self._route_request(urlsplit(self.path), request_body)
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        headers = {"Content-Length": len(body), "Content-Type": "application/json"} | (response.headers or {})
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _handle_request

    def _route_request(self, url, body):
        server = self.server
        query = dict(parse_qsl(url.query))
        route = _ROUTE_PATTERN.fullmatch(url.path)
        if not route:
            return _NOT_FOUND
        name = unquote(route["name"]) or query.get("name", "")
        generation = str(server.generations[name]) if name in server.objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return _Response(HTTPStatus.PRECONDITION_FAILED)
        if url.path.startswith("/upload"):
            return self._handle_upload(name, query, body)
        if not name and route["objects"]:
            return _Response(HTTPStatus.OK, server.list_objects(query))
        if not name:
            return _Response(HTTPStatus.OK, {"kind": "storage#bucket", "name": "bucket"})
        if name not in server.objects:
            return _NOT_FOUND
        if query.get("ifGenerationNotMatch") == generation:
            return _Response(HTTPStatus.NOT_MODIFIED)
        if self.command == "DELETE":
            del server.objects[name]
            return _Response(HTTPStatus.NO_CONTENT)
        if route["destination"]:
            return _Response(HTTPStatus.OK, server.put_object(unquote(route["destination"]), server.objects.pop(name)))
        if query.get("alt") != "media":
            return _Response(HTTPStatus.OK, server.get_metadata(name))
        return self._handle_download(server.objects[name], generation)

    def _handle_download(self, content, generation):
        headers = {"x-goog-generation": generation}
        byte_range = re.fullmatch(r"bytes=(?P<first>\d+)-(?P<last>\d*)", self.headers.get("Range", ""))
        if not byte_range:
            return _Response(HTTPStatus.OK, content, headers)
        start = int(byte_range["first"])
        end = min(len(content), int(byte_range["last"] or len(content)) + 1)
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return _Response(HTTPStatus.PARTIAL_CONTENT, content[start:end], headers)

    def _handle_upload(self, name, query, body):
        server = self.server
        upload_type = query["uploadType"]
        if upload_type == "multipart":
            message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
            metadata, body = (part.get_payload(decode=True) for part in message.get_payload())
            name = json.loads(metadata)["name"]
        elif upload_type == "resumable" and "upload_id" not in query:
            upload_id = str(next(server.id_counter))
            server.resumable_uploads[upload_id] = (json.loads(body)["name"], bytearray())
            location = f"http://{server.address}{self.path}&upload_id={upload_id}"
            return _Response(HTTPStatus.OK, headers={"Location": location})
        elif upload_type == "resumable":
            name, buffer = server.resumable_uploads[query["upload_id"]]
            buffer += body
            if self.headers["Content-Range"].endswith("*"):  # More chunks follow. GCS acknowledges each with a 308.
                return _Response(HTTPStatus.PERMANENT_REDIRECT, headers={"Range": f"bytes=0-{len(buffer) - 1}"})
            body = bytes(buffer)
        return _Response(HTTPStatus.OK, server.put_object(name, body))
