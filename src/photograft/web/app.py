"""The ASGI application and its listening socket."""

import errno
import ipaddress
import socket
from typing import Self

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from photograft.errors import ModelError, PhotograftError, UsageError
from photograft.web.examples import create_examples_router
from photograft.web.middleware import RequestLimitMiddleware, RequestLimits
from photograft.web.registry import ModelRegistry
from photograft.web.routes import create_drafts_router, create_inference_router, create_rembg_router
from photograft.web.schemas import ERROR_RESPONSES


def create_app(models: ModelRegistry, limits: RequestLimits) -> ASGIApp:
    app = FastAPI(
        title="photograft",
        version="1",
        # FastAPI's documentation pages load from a CDN, so the page's API view replaces them.
        docs_url=None,
        redoc_url=None,
        telemetry={"auto_configure": False},
        exception_handlers={
            PhotograftError: _handle_library_error,
            RequestValidationError: _handle_validation_error,
        },
    )
    for create_router in (create_inference_router, create_rembg_router, create_drafts_router):
        app.include_router(create_router(models), prefix="/api", responses=ERROR_RESPONSES)
    app.include_router(create_examples_router())
    static_files = StaticFiles(packages=[(__package__, "static")])
    app.mount("/static", static_files)

    @app.get("/", include_in_schema=False)
    async def get_index_page(request: Request) -> Response:
        return await static_files.get_response("index.html", request.scope)

    return RequestLimitMiddleware(app, limits)


async def _handle_library_error(_: Request, error: PhotograftError) -> JSONResponse:
    """A `ModelError`, such as a failed weight download, is the only error that the request did not cause."""
    status = 503 if isinstance(error, ModelError) else 400 if isinstance(error, UsageError) else 422
    return JSONResponse({"detail": str(error)}, status)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
    fields = ", ".join(f"`{detail['loc'][-1]}` ({detail['msg']})" for detail in error.errors())
    return JSONResponse({"detail": f"Invalid fields: {fields}; see /openapi.json."}, 400)


class Listener:
    """The listening socket. It is bound before models are loaded, so that a port conflict fails fast."""

    def __init__(self, host: str, port: int) -> None:
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self.socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise UsageError(
                    f"Port {port} is in use; stop the process that holds it, or choose another `port`."
                ) from error
            raise UsageError(
                f"Cannot listen on {host}, port {port} ({error}); `host` must be an address of this machine, "
                "and `port` above 1023."
            ) from error
        # Accepted connections inherit this. Without it, a small response waits 40 ms for a delayed ACK.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound_address, port = self.socket.getsockname()[:2]
        ip_address = ipaddress.ip_address(bound_address)
        self.is_loopback = ip_address.is_loopback
        self.host_names = (host,) if self.is_loopback else (host, socket.gethostname())
        url_host = "localhost" if ip_address.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{port}"

    def create_server(self, app: ASGIApp) -> uvicorn.Server:
        return uvicorn.Server(
            uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
