"""Which kernels each kind of command loads. Each case is a new process."""

import subprocess
import sys
import textwrap
from importlib import import_module

from feedloom.cli import kernel_loading
from feedloom.kernels import compilation, jit
from feedloom.kernels.discovery import list_kernel_modules

# Collection then fills the cache, so that no test compiles a lazily imported kernel and logs the warning.
for module_name in list_kernel_modules():
    import_module(module_name)


def run_script(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=900).stdout.splitlines()[-1]


def test_a_command_loads_kernels_on_demand_unless_a_component_has_a_timeout(tmp_path):
    (config := tmp_path / "feed.toml").write_text("[surfaces.home.nominators.slow]")
    source = f"""
        from feedloom.cli import main
        from feedloom.kernels import jit

        def get_loaded_share():
            return sum(kernel._callable is not None for kernel in jit.list_kernels()) / len(jit.list_kernels())

        assert main(["config"]) == 0
        initial_share = get_loaded_share()
        from feedloom.plugins import Nominator, register

        @register("slow")
        class SlowNominator(Nominator):
            def nominate(self, context):
                return []

        assert main(["config", {str(config)!r}]) == 0
        print(initial_share, get_loaded_share())
    """
    initial_share, final_share = map(float, run_script(source).split())
    assert initial_share < 0.05
    assert final_share == 1


def test_a_started_server_has_loaded_every_kernel_of_a_request():
    source = """
        from fastapi.testclient import TestClient
        from feedloom.kernels import jit
        from feedloom.server import ServerSettings, create_app

        app = create_app(ServerSettings("memory://", build_every=None))
        with TestClient(app, base_url="http://127.0.0.1") as client:
            kernel_count = len(jit.list_kernels())
            client.post("/v1/items", json=[{"id": "p1", "title": "a b", "embedding": [1.0, 0.0]}]).raise_for_status()
            client.post("/v1/mute", json={"user": "ann", "words": ["c"]}).raise_for_status()
            client.post("/v1/feed", json={"user": "ann"}).raise_for_status()
            print(len(jit.list_kernels()) - kernel_count)
    """
    assert run_script(source) == "0"


def test_children_start_at_the_first_miss_and_end_with_the_block(monkeypatch):
    children = []
    start_process = subprocess.Popen

    def start_idle_child(command, **options):
        children.append(start_process([sys.executable, "-c", "import time; time.sleep(60)"], **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", start_idle_child)
    with kernel_loading.compile_in_parallel(3):
        assert not children
        for listener in compilation.listeners * 2:
            listener()
        assert [child.poll() for child in children] == [None, None]
    assert None not in [child.returncode for child in children]
    assert not compilation.listeners


def test_compile_reports_the_kernel_count_and_rejects_an_invalid_job_count(run_cli):
    assert run_cli("compile", "--jobs", "0") == (1, "", "feedloom: --jobs must be at least 1, not 0\n")
    assert run_cli("compile")[:2] == (0, f"The cache has all {len(jit.list_kernels())} kernels.\n")
