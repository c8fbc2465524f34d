import pytest

from feedloom import Matrix, Predictor
from feedloom.cli import main

CONFIG = """
[predictors.courses.matrices]
users = { weight = 3 }
topics = { measure = "sorensen" }
"""
PREFIX = "predictor:Shop[1]"


@pytest.fixture
def run_import(server, tmp_path, capsys):
    (tmp_path / "feed.toml").write_text(CONFIG)
    sets = {"all_items": ["a", "sku:1", "lonely"], "users:items:ann:7": ["a", "sku:1"], "users:items": ["a", "nil"]}
    for key, members in sets.items():
        server.client.sadd(f"{PREFIX}:{key}", *members)
    server.client.zadd(f"{PREFIX}:similarities:a", {"ghost": 9})
    server.client.sadd("predictor:Shop1:users:items:bob", "a", "glob")
    server.client.sadd(f"{PREFIX}:tenant:users:items:cy", "a", "nested")

    def run_import(*arguments):
        status = main(["import-predictor", *arguments, "--redis", server.url, "--config", str(tmp_path / "feed.toml")])
        return status, *capsys.readouterr()

    return run_import


def test_sets_are_copied_and_rescored_and_the_gems_keys_are_unchanged(server, run_import):
    server.client.sadd(f"{PREFIX}:users:items:crawler", *range(1500))
    dumps_before = {key: server.client.dump(key) for key in server.client.scan_iter()}
    status, stdout, stderr = run_import("courses", "--prefix", PREFIX, "--tenant", "t")
    assert (status, stdout) == (0, "Imported 1,503 items, 2 sets and 1,502 pairs into the predictor 'courses'.\n")
    assert "topics:items:*" in stderr
    predictor = Predictor(server.url, "courses", matrices={"users": Matrix()}, prefix="t")
    assert predictor.similarities_for("a", with_scores=True) == [("sku:1", 3)]
    assert predictor.sets_for("a") == ["ann:7"]
    assert "lonely" in predictor.all_items()
    assert {key: server.client.dump(key) for key in dumps_before} == dumps_before


def test_an_unknown_prefix_suggests_an_existing_one(run_import):
    status, _, stderr = run_import("courses")
    assert status == 1
    assert PREFIX in stderr


def test_a_predictor_must_be_configured(run_import):
    assert "no [predictors.course]; did you mean 'courses'" in run_import("course")[2]


def test_an_invalid_id_is_rejected_before_any_write(server, run_import):
    server.client.sadd(f"{PREFIX}:topics:items:x", b"\xff")
    assert "is not UTF-8" in run_import("courses", "--prefix", PREFIX)[2]
    assert not list(server.client.scan_iter("feedloom*"))
