import json

from feedloom import Engine


def test_imported_data_gives_same_page_as_files(run_cli, file_arguments, server, monkeypatch):
    monkeypatch.setenv("FEEDLOOM_REDIS", server.url)
    status, out, err = run_cli("import", *file_arguments, "--namespace", "shop")
    assert (status, out) == (0, "Imported 4 items, 1 follow and 4 events.\n")
    assert "--now 1970-01-01T02:38:20Z" in err
    assert run_cli("build", "--namespace", "shop").out.startswith("Built the namespace 'shop'")
    pages = [json.loads(run_cli("feed", "bob", "--namespace", "shop", "--now", 9500, "--json").out) for _ in range(2)]
    assert pages[0] == pages[1]
    assert {entry["id"] for entry in pages[0]["entries"]} == {"b", "c", "d"}
    assert run_cli("feed", "bob").err.startswith("The page is empty")


def test_import_is_idempotent_even_without_times(run_cli, tmp_path, server):
    (tmp_path / "items.csv").write_text("item\na\nb\n")
    (tmp_path / "events.csv").write_text("user,item\nann,a\nann,b\nbob,a\n")
    states = []
    for _ in range(2):
        assert run_cli("import", "--redis", server.url, "--items", "items.csv", "--events", "events.csv").status == 0
        with Engine(server.url) as engine:
            states.append((engine.get_items(["a", "b"]), engine.export_user("ann")))
    assert states[0] == states[1]


def test_invalid_row_aborts_import_before_any_write(run_cli, file_arguments, tmp_path, server):
    (tmp_path / "events.csv").write_text("user,item,type\nann,a,like\nann,b,\x1b[2J\n")
    status, _, err = run_cli("import", "--redis", server.url, *file_arguments)
    assert (status, server.client.dbsize()) == (1, 0)
    assert r"events.csv, line 3, column 'type': '\x1b[2J' is not an event type" in err
    skip_result = run_cli("import", "--check", "--skip-bad-rows", *file_arguments)
    assert skip_result.out == "Checked 4 items, 1 follow and 1 event. Skipped 1 bad row.\n"


def test_parsing_options_apply_to_imported_data(run_cli, tmp_path, server):
    (tmp_path / "items.csv").write_text("réf;when;tags;size\n007;01/02/2024 01:00;a,b;XL\n", encoding="cp1252")
    options = "--column item=réf --column created=when --encoding cp1252 --date-order dmy --timezone Europe/Paris"
    item_options = "--tag-separator , --attribute size --items items.csv"
    assert run_cli("import", "--redis", server.url, *options.split(), *item_options.split()).status == 0
    with Engine(server.url) as engine:
        (item,) = engine.get_items(["007"])
    assert (item.created, list(item.tags), item.attributes) == (1706745600, ["a", "b"], {"size": "XL"})


def test_import_reports_events_dropped_by_retention(run_cli, file_arguments, tmp_path, server):
    (tmp_path / "feed.toml").write_text('[retention]\nevents = "180d"\n')
    assert (
        "and so are not kept: 4."
        in run_cli("import", "--redis", server.url, "--config", "feed.toml", *file_arguments).err
    )


def test_import_and_export_use_the_deployed_configuration(run_cli, file_arguments, server):
    with Engine(server.url) as engine:
        engine.deploy({"retention": {"events": "180d"}, "predictors": {"courses": {"matrices": {"users": {}}}}})
    assert "and so are not kept: 4." in run_cli("import", "--redis", server.url, *file_arguments).err
    assert "Predictors belong to no namespace" in run_cli("export", "--redis", server.url, "--out", "exported").err
