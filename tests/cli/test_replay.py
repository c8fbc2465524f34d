import csv
import json
import shlex

import pytest

from tests.replay.logs import make_social_records


@pytest.fixture
def log_arguments(tmp_path):
    for kind, rows in make_social_records().items():
        with (tmp_path / f"{kind}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return ["--events", "events.csv", "--items", "items.csv"]


def test_replay_prints_json_with_the_given_configurations_first_and_writes_a_report(run_cli, log_arguments, tmp_path):
    (tmp_path / "new.toml").write_text("[surfaces.home.nominators]\nfresh = {}\n")
    options = ["--config", "new.toml", "--config", "built-in", "--requests", 10, "--builds", 1, "--report", "r.html"]
    status, out, _ = run_cli("replay", *log_arguments, *options, "--json", "--from", "2027-01-16T05:00Z")
    report = json.loads(out)
    assert (status, [result["name"] for result in report["results"]]) == (
        0,
        ["new.toml", "built-in", "trending", "newest"],
    )
    assert 0 <= report["start"] - 1_800_075_600 < 600
    assert "new.toml" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_fit_prints_before_and_after_and_the_command_that_tests_it(run_cli, log_arguments, server):
    status, out, _ = run_cli(
        "fit", *log_arguments, "--out", "my fit", "--redis", server.url, "--requests", 30, "--trials", 1
    )
    assert status == 0 and "NDCG before 0." in out
    status, out, _ = run_cli(*shlex.split(out.rpartition(": feedloom ")[2]), "--requests", 10, "--redis", server.url)
    assert status == 0 and "Inside my fit/feed.toml" in out


def test_unwritable_output_path_fails_early(run_cli, log_arguments):
    assert "events.csv is not a directory" in run_cli("fit", *log_arguments, "--out", "events.csv").err
    assert "it is a directory" in run_cli("replay", *log_arguments, "--report", ".").err
