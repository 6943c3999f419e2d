"""Construction of the FastAPI application, and the `serve` entry point."""

import contextlib
import re
import secrets
import socket
from http import HTTPStatus
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from tcgl_jax.errors import UserError
from tcgl_jax.index.video_index import open_index
from tcgl_jax.reports.html import render_template
from tcgl_jax.server import labeling_routes, media_routes, search_routes
from tcgl_jax.server.access_control import AccessControlMiddleware, is_loopback
from tcgl_jax.server.index_service import ConflictError, IndexService, NotFoundError

DEFAULT_PORT = 8765
_PAGE_DIRECTORY = Path(__file__).with_name("page")
_ERROR_STATUSES: dict[type[Exception], HTTPStatus] = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    RequestValidationError: HTTPStatus.UNPROCESSABLE_ENTITY,
}
_MAX_REPORTED_VALIDATION_ERRORS = 5
_TOKEN_PATTERN = re.compile(r"[\w.~-]{16,200}", re.ASCII)
_GENERATED_TOKEN_BYTES = 24
_WILDCARD_HOSTS = ("", "0.0.0.0", "::")


def _handle_error(_: Request, error: Exception) -> JSONResponse:
    """Converts an expected exception to a JSON response with its message in `detail`."""
    detail = str(error)
    if isinstance(error, RequestValidationError):
        # FastAPI's default response echoes the input, which may not be serializable, as with NaN.
        field_errors = error.errors()[:_MAX_REPORTED_VALIDATION_ERRORS]
        detail = "; ".join(f"{field_error['loc'][-1]}: {field_error['msg']}" for field_error in field_errors)
    status = _ERROR_STATUSES.get(type(error), HTTPStatus.BAD_REQUEST)
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)


def create_app(index: str | Path, token: str | None = None) -> FastAPI:
    """Opens an index, and creates the application that serves it.

    Args:
        index: The index directory.
        token: The token that every request must present. If None, requests must use a loopback address.

    Returns:
        The ASGI application.
    """
    service = IndexService(open_index(index))
    if service.index.encoder.supports_text:
        # The text tower stays in memory after its second use. Warm it up, so that no search waits for it to load.
        for text in ("a", "b"):
            service.index.create_query(text=text)
    # FastAPI's built-in documentation pages load scripts from the internet, so `/docs` is rendered below instead.
    app = FastAPI(title="tcgl serve", version="1", docs_url=None, redoc_url=None)
    for routes in (search_routes, labeling_routes, media_routes):
        app.include_router(routes.create_router(service))
    for error_type in (UserError, OSError, ClientDisconnect, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(AccessControlMiddleware, token=token, upload_paths=search_routes.UPLOAD_PATHS)
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))

    @app.get("/", include_in_schema=False)
    def get_page() -> FileResponse:
        return FileResponse(_PAGE_DIRECTORY / "index.html")

    @app.get("/docs", include_in_schema=False)
    def get_api_docs() -> HTMLResponse:
        return HTMLResponse(render_template("tcgl_jax.server", "docs.html", openapi=app.openapi()))

    return app


def _create_listener(host: str, port: int | None) -> socket.socket:
    """Returns a listening socket. If `port` is None, it uses `DEFAULT_PORT`, or any free port if that is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((host, DEFAULT_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on host {host}, port {port}: {error}") from error


def _format_url(host: str, port: int, token: str | None) -> str:
    hostname = socket.gethostname() if host in _WILDCARD_HOSTS else host
    if ":" in hostname:  # An IPv6 address.
        hostname = f"[{hostname}]"
    query = f"?token={token}" if token else ""
    return f"http://{hostname}:{port}/{query}"


def serve(index: str | Path, port: int | None = None, host: str = "127.0.0.1", token: str | None = None) -> None:
    """Serves a web page and a JSON API for an index until it is interrupted, and prints their URL.

    Args:
        index: The index directory.
        port: The TCP port, or 0 for any free port. The default is 8765, or any free port if that is in use.
        host: The address to listen on.
        token: The token that every request must present. If it is None and `host` is not a loopback address, a random
            token is generated.

    Raises:
        UserError: If `token` is invalid, if the address is not available, or if the index cannot be opened.
    """
    if token is not None and not _TOKEN_PATTERN.fullmatch(token):
        raise UserError(f"token must be 16 to 200 ASCII letters, digits or dashes, got {len(token)} characters.")
    if not token and not is_loopback(host):
        token = secrets.token_urlsafe(_GENERATED_TOKEN_BYTES)
    with _create_listener(host, port) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(index, token)
        _, bound_port, *_ = listener.getsockname()
        print(f"Serving at {_format_url(host, bound_port, token)}", flush=True)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_keep_alive=75, timeout_graceful_shutdown=3
        )
        uvicorn.Server(config).run([listener])
