"""Shared fixtures. FEEDLOOM_TEST_KERNEL_CHECKS selects the run-time checks in kernels:

- `types` (default): every call from Python checks its argument types.
- `none`: kernels run as they do in production.
- `bounds`: type checks, and numba's bounds check on every array index. These kernels have separate cache entries.
"""

import os
from pathlib import Path

import fakeredis
import numba
import pytest
from hypothesis import HealthCheck, settings

import feedloom
from feedloom.kernels import jit
from tests.helpers import NOW
from tests.servers import SERVER_PATH, start_redis_cluster, start_redis_server

KERNEL_CHECKS = os.environ.get("FEEDLOOM_TEST_KERNEL_CHECKS", "types")
if KERNEL_CHECKS not in ("types", "none", "bounds"):
    raise pytest.UsageError(f"FEEDLOOM_TEST_KERNEL_CHECKS must be types, none or bounds, not {KERNEL_CHECKS!r}")
jit.ALWAYS_CHECK_TYPES = KERNEL_CHECKS != "none"
if KERNEL_CHECKS == "bounds":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"  # for child processes
    numba.config.BOUNDSCHECK = 1  # numba has already read this process's environment

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolate_snapshots(tmp_path_factory):
    """Keep the snapshots of all tests, and of their child processes, out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLOOM_SNAPSHOT_DIR", str(tmp_path_factory.mktemp("snapshots")))
        yield


@pytest.fixture(scope="session")
def shared_server():
    if SERVER_PATH is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not on the PATH")
    with start_redis_server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A real, empty Redis, with `.url` and `.client`."""
    shared_server.client.flushall()
    return shared_server


@pytest.fixture(scope="session")
def shared_cluster(shared_server):
    with start_redis_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """A real, empty cluster of three primaries, with `.url`, `.client` and `.nodes`."""
    shared_cluster.client.flushall()
    return shared_cluster


@pytest.fixture(params=["fakeredis", "redis", pytest.param("cluster", marks=pytest.mark.servers)])
def client(request):
    """An empty database on each back end, as an application's own client."""
    if request.param == "fakeredis":
        return fakeredis.FakeRedis(server=fakeredis.FakeServer())
    return request.getfixturevalue("cluster" if request.param == "cluster" else "server").client


@pytest.fixture(scope="session")
def external_data_directory():
    """The directory of public datasets and reference results, which the project does not ship."""
    directory = Path(os.environ.get("FEEDLOOM_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip("the public datasets are absent; set FEEDLOOM_TEST_DATA to their directory")
    return directory


class Clock:
    """A fake clock. Tests advance it by assigning to `now`."""

    def __init__(self):
        self.now = NOW

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def make_engine(client, clock):
    """A factory of engines that share one database and one clock. Extra keywords configure the surface `home`."""

    def make_engine(config=None, namespace="test", **home):
        if home:
            config = {**(config or {}), "surfaces": {"home": home}}
        return feedloom.Engine(client, config=config, namespace=namespace, clock=clock)

    return make_engine
