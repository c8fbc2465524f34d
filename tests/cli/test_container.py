"""Runs the commands of Dockerfile and compose.yaml without a container engine: non-root, on a read-only install."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest
import yaml

import feedloom
from tests.servers import find_free_port, wait_until

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
USER_ID, GROUP_ID = map(int, re.search(r"^USER (\d+):(\d+)$", DOCKERFILE, re.MULTILINE).groups())
API_KEY = "0123456789abcdef"
PYTHON = os.path.realpath(sys.executable)  # a virtual environment may link to it through a private directory
COMMAND = [PYTHON, "-m", "feedloom.cli"]
USER_OPTIONS = {"user": USER_ID, "group": GROUP_ID, "extra_groups": []} if os.geteuid() == 0 else {}


@pytest.fixture
def image_directory():
    """A copy of the package in `install/`, and an empty `home/`. Other users cannot enter pytest's own directories."""
    try:
        environment = {"PYTHONPATH": sysconfig.get_path("purelib")}
        subprocess.run([PYTHON, "-c", "import redis"], env=environment, check=True, timeout=60, cwd="/", **USER_OPTIONS)
    except PermissionError, subprocess.CalledProcessError:
        pytest.skip(f"user {USER_ID} cannot read this Python environment")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        shutil.copytree(Path(feedloom.__file__).parent, directory / "install/feedloom")
        (directory / "home").mkdir()
        yield directory


def get_environment(directory):
    python_path = os.pathsep.join([str(directory / "install"), sysconfig.get_path("purelib")])
    return {"PATH": os.environ["PATH"], "HOME": str(directory / "home"), "PYTHONPATH": python_path}


def make_read_only(directory):
    for path in [directory, *directory.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)


@contextmanager
def run_service(name, directory, redis_url, port):
    """Run a Compose service's command on loopback, with its output in `NAME.log`."""
    replacements = {"0.0.0.0": "127.0.0.1", "8000": str(port)}
    arguments = [replacements.get(argument, argument) for argument in SERVICES[name]["command"]]
    values = {"FEEDLOOM_REDIS": redis_url, "FEEDLOOM_API_KEY": API_KEY}
    environment = get_environment(directory) | {key: values[key] for key in SERVICES[name]["environment"]}
    with (directory / f"{name}.log").open("w") as log:
        options = {"env": environment, "cwd": directory / "home", "stdout": log, "stderr": log, **USER_OPTIONS}
        process = subprocess.Popen([*COMMAND, *arguments], **options)
        try:
            yield process
        finally:
            process.terminate()
            process.wait(60)


@pytest.mark.servers
def test_server_and_worker_run_without_compiling(server, image_directory):
    assert re.search(r"^RUN \S*feedloom compile$", DOCKERFILE, re.MULTILINE)
    subprocess.run([*COMMAND, "compile"], env=get_environment(image_directory), check=True, timeout=900)
    make_read_only(image_directory / "install")
    if USER_OPTIONS:
        os.chown(image_directory / "home", USER_ID, GROUP_ID)
    port = find_free_port()
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with ExitStack() as stack:
        names = "server", "worker"
        processes = [stack.enter_context(run_service(name, image_directory, server.url, port)) for name in names]
        url = f"http://127.0.0.1:{port}"
        client = stack.enter_context(httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60))
        wait_until(
            lambda: processes[0].poll() is not None or client.get("/readyz").is_success, httpx2.TransportError, 300
        )
        _, _, *arguments = [part.replace("8000", str(port)) for part in SERVICES["server"]["healthcheck"]["test"]]
        subprocess.run([PYTHON, *arguments], env=get_environment(image_directory), check=True, timeout=60)
        client.post("/v1/items", json=[{"id": "p1"}, {"id": "p2"}]).raise_for_status()
        client.post("/v1/events", json=[{"user": "ann", "item": item} for item in ("p1", "p2")]).raise_for_status()
        wait_until(lambda: "Built" in (image_directory / "worker.log").read_text(), seconds=300)
        assert len(client.post("/v1/feed", json={"user": "bob"}).json()["entries"]) == 2
    assert [process.returncode for process in processes] == [0, 0]
    assert not any("compiling" in (image_directory / f"{name}.log").read_text() for name in names)
    assert not list((image_directory / "home").rglob("*.nbi"))


def test_compile_fails_at_once_if_no_cache_directory_is_writable(image_directory):
    for path in list(image_directory.rglob("*.nbi")):
        path.unlink()
    make_read_only(image_directory)
    options = {"env": get_environment(image_directory), "cwd": image_directory, **USER_OPTIONS}
    result = subprocess.run([*COMMAND, "compile", "--jobs=1"], capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 1
    assert result.stderr.endswith("no cache directory is writable; set NUMBA_CACHE_DIR to a writable directory\n")
