"""Admission control (host and origin checks, upload and queue limits) and the worker pool for handlers."""

import asyncio
import ipaddress
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from photograft.parallel import get_worker_count

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_WORKER_POOL = ThreadPoolExecutor(get_worker_count())


@dataclass(frozen=True)
class RequestLimits:
    max_upload_megabytes: int = 100
    max_queue_length: int = 32
    allowed_hosts: tuple[str, ...] = ()
    """In addition to localhost and IP addresses."""
    receive_timeout: float = 30
    """Seconds for which an upload may stall, since it occupies a queue slot."""


class RequestLimitMiddleware:
    """Enforces `RequestLimits` before the body is read, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, limits: RequestLimits) -> None:
        self._app, self._limits = app, limits
        self._allowed_hosts = {_parse_hostname(f"//{host}") for host in limits.allowed_hosts} - {""}
        self._free_slot_count = get_worker_count() + limits.max_queue_length

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        headers, slot_count = Headers(scope=scope), int(scope["method"] == "POST")  # only POST runs inference
        try:
            self._validate_host_and_origin(headers)
            self._validate_body_size(int(headers.get("content-length", 0)))
            if slot_count > self._free_slot_count:
                raise HTTPException(429, "The request queue is full; retry later.", {"Retry-After": "1"})
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            return await response(scope, receive, send_with_headers)
        self._free_slot_count -= slot_count
        try:
            await self._app(scope, self._limit_receive(receive) if slot_count else receive, send_with_headers)
        finally:
            self._free_slot_count += slot_count

    def _validate_host_and_origin(self, headers: Headers) -> None:
        """Reject DNS rebinding and cross-site request forgery, which any website can attempt."""
        host, origin = headers.get("host", ""), headers.get("origin")
        hostname = _parse_hostname(f"//{host}")
        if not (hostname == "localhost" or hostname in self._allowed_hosts or _is_ip_address(hostname)):
            raise HTTPException(
                403, f"The Host header '{host}' is not allowed; start the server with --allow-host for it."
            )
        # A proxy may rewrite Host, so an allowed host name also counts as the same origin.
        if origin is not None and origin.partition("://")[2] != host and not self._is_proxy_origin(origin):
            raise HTTPException(
                403, f"The Origin header '{origin}' is not allowed; use the server's own page."
            )

    def _is_proxy_origin(self, origin: str) -> bool:
        hostname = _parse_hostname(origin)
        return hostname in self._allowed_hosts and hostname != "localhost" and not _is_ip_address(hostname)

    def _validate_body_size(self, byte_count: int) -> None:
        if byte_count > (limit := self._limits.max_upload_megabytes) * 10**6:
            raise HTTPException(
                413, f"The request body is over {limit} MB; reduce it, or raise the server's --max-upload."
            )

    def _limit_receive(self, receive: Receive) -> Receive:
        """Wrap `receive` with the timeout and the size limit, since a chunked upload declares no length."""
        byte_count = 0

        async def receive_with_limits() -> Message:
            nonlocal byte_count
            timeout = self._limits.receive_timeout
            try:
                async with asyncio.timeout(timeout):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The upload stalled for {timeout:g} s; retry it.") from None
            byte_count += len(message.get("body", b""))
            self._validate_body_size(byte_count)
            return message

        return receive_with_limits


def run_in_worker[**Parameters, Result](
    handler: Callable[Parameters, Result],
) -> Callable[Parameters, Awaitable[Result]]:
    """Run `handler` in a small thread pool, which bounds memory and keeps the event loop responsive."""

    @wraps(handler)
    async def run_handler(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return await asyncio.get_running_loop().run_in_executor(
            _WORKER_POOL, partial(handler, *args, **kwargs)
        )

    return run_handler


def _parse_hostname(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_ip_address(hostname: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(hostname))
    return False
