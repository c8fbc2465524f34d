"""Health probes and process metrics."""

import os
import subprocess
import sys

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from feedloom.server.metrics import WorkerProcessCollector
from tests.server.live_server import run_server_process
from tests.servers import wait_until

requires_proc = pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="process metrics come from /proc")


@pytest.mark.parametrize("host", ["192.0.2.7", "192.0.2.7:8000", "[2001:db8::7]:8000"])
def test_only_probes_accept_an_ip_address_as_host(start_app, host):
    api = start_app(allowed_hosts=["feeds.test"])  # the test client opens no socket
    paths = "/healthz", "/readyz", "/metrics", "/"
    assert [api.get(path, headers={"Host": host}).status_code for path in paths] == [200, 200, 421, 421]


@requires_proc
def test_each_worker_has_process_metrics(server):
    with (
        run_server_process("serve", "--redis", server.url, "--workers", 2) as (_, url),
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):

        def get_memory_by_pid():
            families = {family.name: family for family in text_string_to_metric_families(client.get("/metrics").text)}
            return {sample.labels["pid"]: sample.value for sample in families["process_resident_memory_bytes"].samples}

        wait_until(lambda: len(get_memory_by_pid()) == 2, seconds=120)
        assert min(get_memory_by_pid().values()) > 10_000_000


@requires_proc
def test_exited_worker_has_no_process_metrics(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as exited:
        (tmp_path / f"{exited.pid}.pid").touch()
    collector = WorkerProcessCollector(tmp_path)
    collector.register_current_process()
    assert {sample.labels["pid"] for family in collector.collect() for sample in family.samples} == {str(os.getpid())}
