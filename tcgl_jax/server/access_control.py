"""Middleware that rejects cross-site requests, unauthenticated remote requests and oversized bodies."""

import ipaddress
import secrets
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MEGABYTE = 1 << 20
MAX_UPLOAD_BYTES = 512 * MEGABYTE
MAX_JSON_BYTES = 8 * MEGABYTE

_CONTENT_SECURITY_POLICY = (
    b"default-src 'self'; media-src 'self' blob:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
]


def is_loopback(host: str) -> bool:
    """Returns whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _create_error_response(status: HTTPStatus, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)


def _parse_hostname(host_header: str) -> str:
    """Returns the host without its port, or an empty string if `host_header` is malformed."""
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _is_page_navigation(request: Request) -> bool:
    """Returns whether `request` opens the page as a top-level document, which a link on any site may do."""
    is_document = request.headers.get("sec-fetch-dest", "document") == "document"
    return request.method == "GET" and request.scope["path"] == "/" and is_document


class AccessControlMiddleware:
    """Checks each request's origin, token and size, and adds security headers to each response.

    Args:
        app: The application to protect.
        token: The token that every request must present. If None, the Host header must be a loopback name instead.
        upload_paths: The routes whose body may have `MAX_UPLOAD_BYTES`. Others are limited to `MAX_JSON_BYTES`.
    """

    def __init__(self, app: ASGIApp, token: str | None, upload_paths: tuple[str, ...]) -> None:
        self._app = app
        self._token = token
        self._upload_paths = upload_paths

    def _is_valid_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), (self._token or "").encode())

    def _check_origin(self, request: Request) -> Response | None:
        host = request.headers.get("host", "")
        # With DNS rebinding, a site can resolve its own name to this machine, and then counts as the same origin.
        if not self._token and not is_loopback(_parse_hostname(host)):
            return _create_error_response(HTTPStatus.FORBIDDEN, "Use the address that `tcgl serve` printed.")
        is_cross_site = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        _, _, origin_host = request.headers.get("origin", f"//{host}").partition("//")
        if (is_cross_site and not _is_page_navigation(request)) or origin_host != host:
            return _create_error_response(HTTPStatus.FORBIDDEN, "Cross-site requests are not allowed.")
        return None

    def _check_token(self, request: Request) -> Response | None:
        if not self._token:
            return None
        _, port = request.scope["server"]
        cookie_name = f"tcgl-{port}"  # Browsers share cookies between the ports of a host.
        if _is_page_navigation(request) and self._is_valid_token(request.query_params.get("token", "")):
            response = RedirectResponse("/", HTTPStatus.SEE_OTHER)
            response.set_cookie(cookie_name, self._token, httponly=True, samesite="lax")
            return response
        bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_valid_token(bearer_token) or self._is_valid_token(request.cookies.get(cookie_name, "")):
            return None
        return _create_error_response(
            HTTPStatus.UNAUTHORIZED, "Use the address that `tcgl serve` printed, or send its token as a Bearer token."
        )

    def _check_body_size(self, request: Request) -> Response | None:
        if "transfer-encoding" in request.headers:
            return _create_error_response(
                HTTPStatus.LENGTH_REQUIRED, "Transfer-Encoding is not supported. Send a Content-Length header."
            )
        max_bytes = MAX_UPLOAD_BYTES if request.scope["path"] in self._upload_paths else MAX_JSON_BYTES
        body_bytes = int(request.headers.get("content-length", 0))
        if body_bytes > max_bytes:
            return _create_error_response(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request body must be at most {max_bytes // MEGABYTE} MB, got {body_bytes:,} bytes.",
            )
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the response of the first check that returns one, or else forwards the request to the application."""

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        early_response = None
        if scope["type"] == "http":
            request = Request(scope)
            early_response = self._check_origin(request) or self._check_token(request) or self._check_body_size(request)
        handler = early_response or self._app
        await handler(scope, receive, send_with_security_headers)
