import json

import pytest


def get_entry_ids(result):
    assert result.status == 0, result.err
    return {entry["id"] for entry in json.loads(result.out)["entries"]}


def test_a_page_from_files_has_sources_and_reasons(run_cli, file_arguments):
    status, out, err = run_cli("feed", "bob", *file_arguments, "--json")
    entries = {entry["id"]: entry for entry in json.loads(out)["entries"]}
    assert (status, err, set(entries)) == (0, "", {"b", "c", "d"})
    assert "item_similarity" in entries["b"]["sources"]
    assert "subscribed_author" in entries["d"]["sources"]
    assert all(entry["reason"] and isinstance(entry["score"], float) for entry in entries.values())


def test_titles_are_escaped(run_cli, file_arguments):
    (row,) = [line for line in run_cli("feed", "bob", *file_arguments).out.splitlines() if "Stew" in line]
    assert r"[bold]Stew[/bold] :smile: \x1b[2J" in row
    assert "item_similarity" in row


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--anonymous", "abcd"),
        ("bob --now 1970-01-01T00:50:00Z", "abc"),
        ("bob --tags bikes --exclude c", "d"),
        ("eve --surface related --context a --limit 1", "b"),
        ("eve --surface nearby --location -33.87,151.2", "a"),
        ("eve --location -33.87,151.2 --max-distance 2", "a"),
        ("--anonymous --attribute title --where title=Soup title=Gears", "ac"),
    ],
)
def test_options_are_passed_to_the_request(run_cli, file_arguments, arguments, expected):
    assert get_entry_ids(run_cli("feed", *arguments.split(), *file_arguments, "--json")) == set(expected)


def test_unknown_user_prints_cold_start_note(run_cli, file_arguments):
    result = run_cli("feed", "-12", *file_arguments, "--json")
    assert get_entry_ids(result) == set("abcd")
    assert result.err == "The user '-12' has no events or follows here, so this page is not personal.\n"


def test_log_without_types_or_times_is_accepted(run_cli, tmp_path):
    (tmp_path / "log.tsv").write_text("userId\tmovieId\n1\ta\n1\tb\n2\ta\n3\tc\n4\tc\n")
    first = json.loads(run_cli("feed", "2", "--events", "log.tsv", "--json").out)["entries"][0]
    assert (first["id"], "item_similarity" in first["sources"]) == ("b", True)


def test_why_names_the_stage(run_cli, file_arguments):
    assert json.loads(run_cli("why", "bob", "a", *file_arguments, "--json").out)["stage"] == "eligibility"
    served = json.loads(run_cli("why", "--anonymous", "a", *file_arguments, "--json").out)
    assert served["stage"] == "served"
    assert run_cli("why", "--anonymous", "a", *file_arguments).out.strip() == served["explanation"]


def test_a_public_log_gives_a_full_page(run_cli, external_data_directory):
    directory = external_data_directory / "data" / "travel"
    options = ["--events", directory / "events.csv.gz", "--items", directory / "items.csv.gz", "--json"]
    assert len(get_entry_ids(run_cli("feed", "101", *options))) == 20


def test_undated_items_expire_by_the_real_clock(run_cli, tmp_path):
    (tmp_path / "items.csv").write_text("id,expires\na,2001-01-01\nb,2100-01-01\n")
    page = json.loads(run_cli("feed", "--anonymous", "--items", "items.csv", "--json").out)
    assert [entry["id"] for entry in page["entries"]] == ["b"]
