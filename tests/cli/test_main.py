import subprocess
import sys

import pytest

from feedloom.cli import COMMANDS


def run_without_packages(packages, *arguments):
    """Run the command in a process where these packages cannot be imported."""
    code = f"import sys; sys.modules.update(dict.fromkeys({packages})); from feedloom.cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_help_imports_no_slow_packages():
    result = run_without_packages(["numpy", "numba", "pydantic", "redis", "duckdb", "rich"], "--help")
    assert result.returncode == 0
    assert all(f"\n    {name}" in result.stdout for name in COMMANDS)


def test_a_missing_extra_is_named():
    result = run_without_packages(["duckdb"], "demo")
    assert result.returncode == 1
    assert result.stderr == "feedloom: `demo` needs duckdb; install it with: pip install 'feedloom[cli]'\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_the_common_options(run_cli, command):
    status, out, _ = run_cli(command, "--help")
    assert (status, "--config" in out, "--namespace" in out) == (0, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("feed bob", "`feed` needs a Redis: pass --redis URL or set FEEDLOOM_REDIS, or pass files with any of"),
        ("feed --events events.csv", "give either a USER or --anonymous"),
        ("feed bob --anonymous --events events.csv", "give either a USER or --anonymous"),
        ("feed bob --events events.csv --redis memory://", "give either --redis or files"),
        ("feed bob --events events.csv --surface hom", "there is no surface 'hom'; did you mean 'home'?"),
        ("feed bob --events events.csv --now soon", "--now: 'soon' is not a time"),
        ("feed bob --events absent.csv", "cannot read absent.csv: No such file or directory"),
        ("feed bob --events events.csv --config absent.toml", "cannot read absent.toml"),
        ("import --redis memory://", "`import` needs files: pass any of --events"),
        ("import --events events.csv", "`import` needs a Redis"),
        ("build --redis localhost", "a Redis URL starts with"),
        ("build --redis unix://absent.sock", "Redis"),
    ],
)
def test_input_error_prints_one_line(run_cli, file_arguments, arguments, message):
    status, out, err = run_cli(*arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"feedloom: {message}")
