"""Temporary Redis servers on loopback, for tests and benchmarks."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

SERVER_PATH = shutil.which(os.environ.get("FEEDLOOM_TEST_SERVER", "redis-server"))
HOST = "127.0.0.1"
SLOT_COUNT = 16384
_allocated_ports = set()


def find_free_port():
    """Return an unused port below the ephemeral range, where a client could take it while a server restarts.

    Each pytest-xdist worker draws from a disjoint set of ports.
    """
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % worker_count
    while True:
        port = random.SystemRandom().randrange(15_000 + worker_index, 32_000, worker_count)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            if port not in _allocated_ports:
                _allocated_ports.add(port)
                return port


def wait_until(condition, errors=(), seconds=60):
    """Poll `condition` until its result is truthy, and return that. `errors` are retried until the timeout."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
            assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        except errors:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.01)


class Server:
    """One redis-server, which can be killed and restarted on the same port and directory."""

    def __init__(self, directory, options=(), config_path=None):
        self.port = find_free_port()
        self.directory = directory
        self.options = options
        self.config_path = config_path
        self.url = f"redis://{HOST}:{self.port}"
        self.client = redis.Redis(port=self.port, host=HOST, retry=None, socket_timeout=30)

    def start(self):
        config = [self.config_path] if self.config_path else ["--save", ""]
        command = [
            SERVER_PATH,
            *config,
            "--bind",
            HOST,
            "--port",
            str(self.port),
            "--dir",
            self.directory,
            *self.options,
        ]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self.client.ping, redis.ConnectionError)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def suspend_process(self):
        """Suspend the process, so that connections stay open and get no replies."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def cluster(self, *arguments):
        """Run a CLUSTER subcommand and return its raw reply."""
        return self.client.execute_command("CLUSTER", *arguments)

    def has_caught_up_with(self, primary):
        primary_offset = primary.client.info("replication")["master_repl_offset"]
        state = self.client.info("replication")
        return state.get("master_link_status") == "up" and state["master_repl_offset"] >= primary_offset


@contextmanager
def start_redis_server(*options, settings=None):
    """`settings` is the text of a configuration file, which Sentinel needs."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "redis.conf")
        config_path.write_text(settings or "")
        server = Server(directory, options, config_path if settings else None)
        try:
            server.start()
            yield server
        finally:
            server.client.close()
            server.kill()


class Cluster:
    """Three primaries, each with a third of the slots."""

    def __init__(self, stack):
        self._stack = stack
        self.nodes = []
        for n in range(3):
            self.add_node().cluster("ADDSLOTSRANGE", SLOT_COUNT * n // 3, SLOT_COUNT * (n + 1) // 3 - 1)
        self.wait_for_convergence()
        self.url = self.nodes[0].url.replace("redis", "redis+cluster")
        self.client = stack.enter_context(redis.RedisCluster(HOST, self.nodes[0].port))

    def add_node(self):
        bus_port = find_free_port()
        options = "--cluster-enabled", "yes", "--cluster-port", str(bus_port), "--repl-diskless-sync-delay", "0"
        node = self._stack.enter_context(start_redis_server(*options, "--cluster-allow-replica-migration", "no"))
        node.cluster("SET-CONFIG-EPOCH", len(self.nodes) + 1)
        node.name = node.cluster("MYID")
        for other in self.nodes:
            other.cluster("MEET", HOST, node.port, bus_port)
        self.nodes.append(node)
        return node

    def add_replica(self, primary):
        node = self.add_node()
        self.wait_for_convergence()
        node.cluster("REPLICATE", primary.name)
        wait_until(lambda: node.has_caught_up_with(primary))
        # A primary votes only for a node that it knows to be a replica.
        wait_until(lambda: all(b"slave " + primary.name in other.cluster("NODES") for other in self.nodes))
        return node

    def wait_for_convergence(self):
        def has_converged(node):
            node_table = node.cluster("NODES")
            return b"cluster_state:ok" in node.cluster("INFO") and all(other.name in node_table for other in self.nodes)

        wait_until(lambda: all(map(has_converged, self.nodes)))

    def get_slot_owner(self, slot):
        """Return the node that owns `slot`, once all nodes agree. After a migration, one may report the old owner."""

        def get_agreed_owner():
            ports = {row[2][1] for node in self.nodes for row in node.cluster("SLOTS") if row[0] <= slot <= row[1]}
            return len(ports) == 1 and next(node for node in self.nodes if node.port in ports)

        return wait_until(get_agreed_owner)

    def migrate_slot(self, slot, source, target):
        """Move a slot as `redis-cli --cluster reshard` does, yielding before each key and after the last."""
        target.cluster("SETSLOT", slot, "IMPORTING", source.name)
        source.cluster("SETSLOT", slot, "MIGRATING", target.name)
        yield
        while keys := source.cluster("GETKEYSINSLOT", slot, 1):
            source.client.migrate(HOST, target.port, keys, 0, 30_000)
            yield
        # The target takes an epoch above all that it knows. If the source's epoch were higher, an in-flight gossip
        # message would reassign the slot to the source, and the two nodes would redirect to each other forever.
        wait_until(self._have_epochs_converged)
        for node in dict.fromkeys([target, source, *self.nodes]):
            node.cluster("SETSLOT", slot, "NODE", target.name)

    def _have_epochs_converged(self):
        views = [[line.split() for line in node.cluster("NODES").splitlines()] for node in self.nodes]
        return len({frozenset((fields[0], fields[6]) for fields in view) for view in views}) == 1


@contextmanager
def start_redis_cluster():
    with ExitStack() as stack:
        yield Cluster(stack)
