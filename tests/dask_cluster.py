"""A temporary Dask scheduler and worker processes on loopback, for tests and benchmarks."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager

from distributed import Client

from tests.servers import HOST, find_free_port

_COMMON_OPTIONS = "--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"


class DaskCluster:
    """Each worker is one process with one thread, and is not restarted."""

    def __init__(self, directory):
        self.directory = directory
        port = find_free_port()
        self.address = f"tcp://{HOST}:{port}"
        self.scheduler = self._start_process("scheduler", "--port", str(port))
        self.workers = []

    def start_workers(self, count):
        """Start `count` more workers, and wait until every live one has joined."""
        options = self.address, "--no-nanny", "--nthreads", "1", "--local-directory", self.directory
        self.workers += [self._start_process("worker", *options) for _ in range(count)]
        with Client(self.address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(sum(worker.poll() is None for worker in self.workers), timeout=120)

    def stop_processes(self):
        for process in [*self.workers, self.scheduler]:
            process.kill()
            process.wait()

    def _start_process(self, command, *options):
        arguments = [sys.executable, "-m", f"distributed.cli.dask_{command}", *_COMMON_OPTIONS, *options]
        return subprocess.Popen(arguments)


@contextmanager
def start_dask_cluster(worker_count):
    with tempfile.TemporaryDirectory() as directory:
        cluster = DaskCluster(directory)
        try:
            cluster.start_workers(worker_count)
            yield cluster
        finally:
            cluster.stop_processes()
