"""The commands `deploy` and `rollback`, and the commands that follow a deployment."""

import json

from feedloom.engine import compile_config


def test_import_and_feed_follow_the_deployment_until_a_rollback(run_cli, server, tmp_path):
    redis = "--redis", server.url
    (tmp_path / "feed.toml").write_text("[events]\nupvote = 2\n[surfaces.top.nominators.trending]\n")
    (tmp_path / "events.csv").write_text("user,item,type,time\nann,a,upvote,1700000000\n")
    version = compile_config("feed.toml").version
    assert version in run_cli("deploy", "feed.toml", *redis).out
    assert version in run_cli("deploy", "--list", *redis).out
    assert run_cli("import", "--events", "events.csv", *redis).status == 0
    page = json.loads(run_cli("feed", "bob", "--surface", "top", "--json", *redis).out)
    assert [entry["id"] for entry in page["entries"]] == ["a"]
    assert "the deployed version is" in run_cli("rollback", "--expected-version", "other", *redis).err
    assert "back to the built-in configuration" in run_cli("rollback", *redis).out
    assert "there is no surface 'top'" in run_cli("feed", "bob", "--surface", "top", *redis).err
    assert "no deployment to roll back" in run_cli("rollback", *redis).err


def test_deploy_needs_a_file_and_a_persistent_redis(run_cli):
    assert "needs a configuration" in run_cli("deploy", "--redis", "memory://").err
    assert "memory:// keeps nothing" in run_cli("deploy", "feed.toml", "--redis", "memory://").err
