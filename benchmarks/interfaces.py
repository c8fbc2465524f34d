"""Timed clients for each interface. A client takes a method name and its HTTP JSON body, and returns seconds."""

import asyncio
import http.client
import json
import time
from contextlib import contextmanager

from feedloom import AsyncEngine, Engine, Event, Item
from tests.server.live_server import run_server_process

HTTP_PATHS = {
    "record": "events",
    "undo": "events/undo",
    "add_items": "items",
    "update_item": "items/update",
    "remove_items": "items/remove",
    "add_baskets": "baskets",
    "export_user": "users/export",
    "forget_user": "users/forget",
}


def invoke_method(engine, method_name, body):
    """Convert `body` to the arguments of the engine's method, call it, and return its result."""
    method = getattr(engine, method_name)
    if isinstance(body, list):
        record_type = Item if method_name == "add_items" else Event
        return method([record_type(**fields) for fields in body])
    if method_name in ("follow", "block"):
        return method(body["user"], *body["authors"])
    if method_name == "add_baskets":
        return method(body)
    return method(**body)


def make_timed_client(engine):
    """Return a timed client for an existing `Engine`."""

    def time_call(method_name, body):
        start = time.perf_counter()
        invoke_method(engine, method_name, body)
        return time.perf_counter() - start

    return time_call


@contextmanager
def open_sync_client(url, config):
    """Yield a timed client for a new `Engine`."""
    with Engine(url, config=config) as engine:
        yield make_timed_client(engine)


@contextmanager
def open_async_client(url, config):
    """Yield a timed client for a new `AsyncEngine`."""

    async def time_call(method_name, body):
        start = time.perf_counter()
        await invoke_method(engine, method_name, body)
        return time.perf_counter() - start

    engine = AsyncEngine(url, config=config)
    with asyncio.Runner() as runner:
        yield lambda method_name, body: runner.run(time_call(method_name, body))
        runner.run(engine.close())


@contextmanager
def open_http_client(url, config):
    """Start `feedloom serve` and yield a timed client with one keep-alive connection."""

    def time_call(method_name, body):
        payload = json.dumps(body).encode()
        start = time.perf_counter()
        connection.request(
            "POST", f"/v1/{HTTP_PATHS.get(method_name, method_name)}", payload, {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        content = response.read()
        elapsed = time.perf_counter() - start
        assert response.status == 200, content
        return elapsed

    def time_call_with_reconnect(method_name, body):
        try:
            return time_call(method_name, body)
        except ConnectionError:  # the server closes idle connections
            connection.close()
            return time_call(method_name, body)

    with run_server_process("serve", "--no-build", "--redis", url, "--config", config) as (_, address):
        connection = http.client.HTTPConnection(address.removeprefix("http://"))
        yield time_call_with_reconnect
