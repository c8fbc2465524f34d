import tomllib


def test_effective_configuration_round_trips(run_cli, tmp_path, monkeypatch):
    (tmp_path / "feed.toml").write_text("[events]\nclap = 2\n[surfaces.top.nominators]\ntrending = {}\n")
    monkeypatch.setenv("FEEDLOOM_CONFIG", "feed.toml")
    printed = run_cli("config").out
    effective = tomllib.loads(printed)
    assert (effective["events"]["clap"], effective["events"]["like"]) == (2, 3)
    assert effective["surfaces"]["top"]["nominators"]["trending"]["limit"] == 100
    (tmp_path / "again.toml").write_text(printed)
    assert tomllib.loads(run_cli("config", "again.toml").out) == effective


def test_invalid_configuration_prints_only_errors(run_cli, tmp_path):
    (tmp_path / "feed.toml").write_text("[surfaces.top.nominators]\ntrendng = {}\n")
    status, out, err = run_cli("config", "feed.toml")
    assert (status, out) == (1, "")
    assert "did you mean 'trending'?" in err
