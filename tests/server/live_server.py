"""Servers on loopback, for tests that need a real socket or a real process."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx2
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import find_free_port, wait_until


def get_metric_value(client, name, **labels):
    """Return the sum of the samples of `feedloom_{name}` that have `labels`."""
    samples = [
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    ]
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"feedloom_{name}" and labels.items() <= sample.labels.items()
    )


@contextmanager
def serve_in_thread(app):
    """Serve `app` on a free loopback port and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", find_free_port(), log_config=None, ws="none"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive())
        yield f"http://127.0.0.1:{server.config.port}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def run_server_process(*arguments, path=None, **environment):
    """Start `feedloom ARGUMENTS --port N`, wait until it is ready, and yield the process and its URL.

    `path` is a directory that is added to its PYTHONPATH and used as its TMPDIR.
    """
    port = find_free_port()
    inherited_environment = {name: value for name, value in os.environ.items() if not name.startswith("FEEDLOOM_")}
    inherited_environment["FEEDLOOM_SNAPSHOT_DIR"] = os.environ.get("FEEDLOOM_SNAPSHOT_DIR", "off")
    if path:
        python_path = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
        environment |= {"PYTHONPATH": python_path, "TMPDIR": str(path)}
    command_line = [sys.executable, "-m", "feedloom.cli", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command_line, env=inherited_environment | environment) as process:
        try:
            with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
                wait_until(
                    lambda: process.poll() is not None or client.get("/readyz").is_success, httpx2.TransportError, 300
                )
            assert process.poll() is None, "the server stopped"
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
