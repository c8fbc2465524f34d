from typing import NamedTuple

import pytest

from feedloom.cli import main

ITEMS_CSV = """item,author,created,lat,lon,tags,title
a,ann,1000,-33.87,151.21,food,Soup
b,ann,2000,,,food,[bold]Stew[/bold] :smile: \x1b[2J
c,cy,3000,,,bikes,Gears
d,cy,9000,,,bikes,Chains
"""
EVENTS_CSV = "user,item,type,time\nbob,a,like,4000\ndee,a,like,4100\ndee,b,like,4200\neve,c,view,9500\n"


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """Return a function that runs the command in an empty directory and captures its status and output."""
    monkeypatch.chdir(tmp_path)
    for name in ("FEEDLOOM_REDIS", "FEEDLOOM_CONFIG", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run_cli(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_error:
            status = exit_error.code
        return CommandResult(status, *capsys.readouterr())

    return run_cli


@pytest.fixture
def file_arguments(tmp_path):
    """Write a small log and return the command-line arguments that name its files."""
    for kind, text in {"items": ITEMS_CSV, "events": EVENTS_CSV, "follows": "user,author\nbob,cy\n"}.items():
        (tmp_path / f"{kind}.csv").write_text(text)
    return ["--items", "items.csv", "--events", "events.csv", "--follows", "follows.csv"]
