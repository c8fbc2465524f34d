"""Assembles the routes and middleware into an ASGI application."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer

from feedloom.engine import AsyncEngine
from feedloom.server import console, engine_routes, monitoring_routes, predictor_routes, report_routes, user_routes
from feedloom.server.errors import register_error_handlers
from feedloom.server.fast_path import FastPathMiddleware
from feedloom.server.metrics import MetricsMiddleware
from feedloom.server.openapi import Application
from feedloom.server.settings import MAX_BATCH_SIZE, MAX_BODY_BYTES, ServerSettings
from feedloom.server.state import ServerState, UserLocations
from feedloom.server.validation import ValidationMiddleware

_DESCRIPTION = f"""Decides what a feed shows next.

A body is JSON of at most {MAX_BODY_BYTES >> 20} MiB, and a batch has at most {MAX_BATCH_SIZE:,} records."""


def create_app(
    settings: ServerSettings, engine: AsyncEngine | None = None, readers: UserLocations | None = None
) -> FastAPI:
    """Return the ASGI application for `settings`.

    `engine` replaces the engine that `settings` describes; the application closes it on shutdown.
    `readers` maps the user ids that the console suggests to their locations.
    """
    state = ServerState(settings, engine, suggested_users=readers or {})
    app = Application(
        title="feedloom",
        version=version("feedloom"),
        description=_DESCRIPTION,
        lifespan=state.lifespan,
        docs_url=None,  # Swagger UI and ReDoc load scripts from third-party hosts
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.server_state = state
    # This only declares the scheme in OpenAPI. ValidationMiddleware checks the key.
    security = [Depends(HTTPBearer(auto_error=False))] if settings.api_keys else []
    app.include_router(engine_routes.router, dependencies=security)
    app.include_router(user_routes.router, dependencies=security)
    app.include_router(report_routes.router, dependencies=security)
    app.include_router(predictor_routes.router, dependencies=security)
    app.include_router(monitoring_routes.router)
    if settings.console:
        app.include_router(console.router)
    register_error_handlers(app)
    app.add_middleware(FastPathMiddleware, state=state)  # the first middleware added is the innermost
    app.add_middleware(ValidationMiddleware, settings=settings)
    app.add_middleware(MetricsMiddleware, metrics=state.metrics)
    return app
