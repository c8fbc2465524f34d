"""Runs the application under uvicorn, in this process or in several workers."""

import asyncio
import gc
import json
import os
import signal
import socket
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import LOGGING_CONFIG

from feedloom.errors import ConfigError, StorageError
from feedloom.server.app import create_app
from feedloom.server.errors import make_unavailable_response
from feedloom.server.metrics import MULTIPROCESS_DIRECTORY_VARIABLE, WorkerProcessCollector
from feedloom.server.settings import ServerSettings

SHUTDOWN_TIMEOUT_SECONDS = 25  # below Kubernetes's default grace period of 30 s
_KEEP_ALIVE_TIMEOUT_SECONDS = 75  # above common load balancers' 60 s, so they close idle connections first
_SETTINGS_VARIABLE = "FEEDLOOM_WORKER_SETTINGS"


def run_server(settings: ServerSettings, app: FastAPI | None = None) -> None:
    """Serve until SIGINT or SIGTERM, then return once the in-flight requests have finished."""
    # Also created with several workers, so that a configuration error is reported once, before they start.
    app = app or create_app(settings)
    _check_address(settings)
    if settings.console and settings.port:
        print(f"The console is at http://{settings.url_host}:{settings.port}/", file=sys.stderr)
    loggers = LOGGING_CONFIG["loggers"] | {"feedloom": {"handlers": ["default"], "level": "INFO", "propagate": False}}
    uvicorn_options: dict[str, Any] = {
        "host": settings.host,
        "port": settings.port,
        "workers": settings.workers,
        "access_log": settings.access_log,
        "log_config": LOGGING_CONFIG | {"loggers": loggers},
        "timeout_graceful_shutdown": SHUTDOWN_TIMEOUT_SECONDS,
        "timeout_keep_alive": _KEEP_ALIVE_TIMEOUT_SECONDS,
        "lifespan": "on",
        # A class would be unpickled, with its slow imports, before a worker answers uvicorn's health checks.
        "http": "feedloom.server.protocol:CoalescingProtocol",
        "ws": "none",
        "proxy_headers": False,
        "server_header": False,
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn re-raises it after a graceful shutdown
    if settings.workers == 1:
        uvicorn.run(_prepare_for_serving(app), **uvicorn_options)
        return
    with TemporaryDirectory(prefix="feedloom-metrics-") as metrics_directory:
        # Workers inherit only the environment.
        os.environ[_SETTINGS_VARIABLE] = json.dumps(asdict(settings))
        os.environ[MULTIPROCESS_DIRECTORY_VARIABLE] = metrics_directory
        uvicorn.run(f"{__name__}:create_worker_app", factory=True, **uvicorn_options)


def create_worker_app() -> FastAPI:
    """Return a worker process's application, from the settings that `run_server` put in the environment."""
    WorkerProcessCollector(Path(os.environ[MULTIPROCESS_DIRECTORY_VARIABLE])).register_current_process()
    return _prepare_for_serving(create_app(ServerSettings(**json.loads(os.environ[_SETTINGS_VARIABLE]))))


class _ShutdownMiddleware:
    """Responds 503 to requests that uvicorn cancels at the shutdown timeout, instead of a 500 and a traceback."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_started = False

        async def send_and_track(message: Message) -> None:
            nonlocal response_started
            response_started = True
            await send(message)

        try:
            await self.app(scope, receive, send_and_track)
        except asyncio.CancelledError:
            if response_started or scope["type"] != "http":
                raise
            response = make_unavailable_response(StorageError("the server shut down before it finished this request"))
            await response(scope, receive, send)


def _prepare_for_serving(app: FastAPI) -> FastAPI:
    """Add shutdown handling to `app`, apply the process-wide GC settings, and return `app`."""
    app.add_middleware(_ShutdownMiddleware)
    gc.collect()
    gc.freeze()  # otherwise each full collection traverses all of numba's objects during a request
    return app


def _check_address(settings: ServerSettings) -> None:
    """Raise `ConfigError` if the address cannot be bound.

    uvicorn binds only after the catalogue has loaded, and exits with its own status code on failure.
    """
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except (OSError, TypeError) as error:  # TypeError: the host name cannot be encoded
        error_number = getattr(error, "errno", None)
        reason = os.strerror(error_number) if error_number and error_number > 0 else "the host name cannot be resolved"
        raise ConfigError(f"cannot listen on port {settings.port} of {settings.host}: {reason}") from error
