"""The HTTP server for the engine and its Predictors, with metrics and a console. Requires the `server` extra."""

from feedloom.server.app import create_app
from feedloom.server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app"]
