"""Middleware that checks the Host header, API key, content type and body size before routing.

On loopback without an API key, the threat is a web page in the operator's browser. A cross-origin JSON request needs
a CORS preflight, which the server never grants, and DNS rebinding leaves the page's own domain in the Host header.
"""

import asyncio
import re
from collections.abc import Mapping
from hmac import compare_digest
from ipaddress import ip_address

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from feedloom.server.console import STATIC_FILES
from feedloom.server.errors import make_error_response
from feedloom.server.settings import BODY_TIMEOUT_SECONDS, MAX_BODY_BYTES, ServerSettings, is_loopback

HEALTH_CHECK_PATHS = frozenset({"/healthz", "/readyz"})
UNAUTHENTICATED_PATHS = frozenset({*HEALTH_CHECK_PATHS, *STATIC_FILES})  # they expose no user data
_PORT_SUFFIX = re.compile(rb":\d*$")


class ValidationMiddleware:
    """Rejects invalid requests, and passes the others on with the body buffered as a single message."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self.app = app
        self._api_keys = [key.encode() for key in settings.api_keys]
        self._allowed_hosts: set[bytes] | None = None  # None allows any: a public address's DNS names are unknown
        if is_loopback(settings.host) or settings.allowed_hosts:
            hosts = ("localhost", "127.0.0.1", "[::1]", settings.url_host, *settings.allowed_hosts)
            self._allowed_hosts = {_normalise_host(host.encode()) for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        if error_response := self._check_headers(scope):
            await error_response(scope, receive, send)
            return
        body = await _read_body(receive)
        if body is None:
            return
        if isinstance(body, Response):
            await body(scope, receive, send)
            return

        async def receive_buffered_body() -> Message:
            return {"type": "http.request", "body": body}

        await self.app(scope, receive_buffered_body, send)

    def _check_headers(self, scope: Scope) -> Response | None:
        """Return the error response for the first check that fails, or None if all pass."""
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if not self._is_host_allowed(scope["path"], headers.get(b"host")):
            message = "the Host header is not an allowed host; add it with --allow-host"
            return make_error_response(421, "wrong_host", message)
        if not self._is_authorised(scope["path"], headers.get(b"authorization", b"")):
            message = "send a valid API key, as `Authorization: Bearer KEY`"
            return make_error_response(401, "unauthorized", message, headers={"WWW-Authenticate": "Bearer"})
        if scope["method"] == "POST" and not _is_uncompressed_json(headers):
            return make_error_response(415, "not_json", "send uncompressed JSON, with `Content-Type: application/json`")
        content_length = headers.get(b"content-length", b"0")
        if content_length.isdigit() and float(content_length) > MAX_BODY_BYTES:
            return _make_too_large_response()
        return None

    def _is_host_allowed(self, path: str, host: bytes | None) -> bool:
        if self._allowed_hosts is None or _normalise_host(host or b"") in self._allowed_hosts:
            return True
        # A health check may use an IP address or omit the header. DNS rebinding can produce neither.
        return path in HEALTH_CHECK_PATHS and (host is None or _is_ip_address(host))

    def _is_authorised(self, path: str, authorization: bytes) -> bool:
        if not self._api_keys or path in UNAUTHENTICATED_PATHS:
            return True
        scheme, _, token = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and any(compare_digest(token.strip(), key) for key in self._api_keys)


async def _read_body(receive: Receive) -> bytes | Response | None:
    """Return the complete body, an error response if it is too large or times out, or None on disconnection."""
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MAX_BODY_BYTES:
                    return _make_too_large_response()
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        reason = f"reading the body timed out after {BODY_TIMEOUT_SECONDS:g} s"
        return make_error_response(408, "too_slow", reason, headers={"Connection": "close"})
    return None


def _make_too_large_response() -> Response:
    return make_error_response(413, "too_large", f"the body is larger than {MAX_BODY_BYTES >> 20} MiB, the limit")


def _is_uncompressed_json(headers: Mapping[bytes, bytes]) -> bool:
    media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    return media_type == b"application/json" and headers.get(b"content-encoding", b"identity") == b"identity"


def _is_ip_address(host: bytes) -> bool:
    try:
        ip_address(_normalise_host(host).strip(b"[]").decode())
    except ValueError:
        return False
    return True


def _normalise_host(host: bytes) -> bytes:
    """Return `host` in lower case and without its port, so that a forwarded port is accepted."""
    return _PORT_SUFFIX.sub(b"", host).lower()
