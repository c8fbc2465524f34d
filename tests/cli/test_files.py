"""Every command that reads files gives the same results for a messy spreadsheet export as for a clean log."""

import json
import shlex
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from feedloom import Engine
from tests.replay.logs import make_social_records

CLEAN_ARGUMENTS = ["--events", "clean.csv"]
MESSY_ARGUMENTS = [
    "--events",
    "messy.csv",
    "--encoding",
    "cp1252",
    "--timezone",
    "Europe/Paris",
    "--column",
    "user=Käufer",
]
MESSY_ARGUMENTS += ["--skip-bad-rows"]


@pytest.fixture(autouse=True)
def write_logs(tmp_path):
    clean, messy = ["user,item,time"], ["Aufrufe im Januar", "", "TIMESTAMP;Preis;productId;Käufer", ";;;", ";1,5;p1;"]
    for event in make_social_records()["events"]:
        local = datetime.fromtimestamp(event["time"], ZoneInfo("Europe/Paris"))
        clean.append(f"{event['user']},{event['item']},{event['time']}")
        messy.append(f"{local:%d.%m.%Y %H:%M};1,5; {event['item']} ;{event['user']}")
    (tmp_path / "clean.csv").write_text("\n".join(clean))
    (tmp_path / "messy.csv").write_bytes("\r\n".join(messy).encode("cp1252"))


def run_json_command(run_cli, *arguments):
    status, out, err = run_cli(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def get_ndcg_scores(report):
    return [(result["name"], result["ndcg"]) for result in report["results"]]


def test_import_feed_and_why(run_cli, server):
    page = run_json_command(run_cli, "feed", "u1", *CLEAN_ARGUMENTS)
    assert page["entries"] and run_json_command(run_cli, "feed", "u1", *MESSY_ARGUMENTS) == page
    assert run_json_command(run_cli, "why", "u1", page["entries"][0]["id"], *MESSY_ARGUMENTS)["stage"] == "served"
    assert "Skipped 1 bad row" in run_cli("import", *MESSY_ARGUMENTS, "--redis", server.url).out
    assert run_cli("import", *CLEAN_ARGUMENTS, "--redis", server.url, "--namespace", "clean").status == 0
    with Engine(server.url) as messy, Engine(server.url, namespace="clean") as clean:
        assert messy.export_user("u1")["events"] == clean.export_user("u1")["events"] != []


def test_replay_and_fit(run_cli, server):
    quick_arguments = "--requests", 10, "--redis", server.url
    status, out, err = run_cli(
        "fit", *MESSY_ARGUMENTS, "--out", "fitted", "--redis", server.url, "--requests", 30, "--trials", 1
    )
    assert status == 0, err
    suggested = run_json_command(run_cli, *shlex.split(out.rpartition(": feedloom ")[2]), *quick_arguments)
    clean = run_json_command(
        run_cli, "replay", *CLEAN_ARGUMENTS, "--config", "built-in", "--config", "fitted/feed.toml", *quick_arguments
    )
    assert get_ndcg_scores(suggested) == get_ndcg_scores(clean) and get_ndcg_scores(clean)[0][1] > 0
