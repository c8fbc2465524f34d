import json


def test_import_restores_what_export_wrote(run_cli, file_arguments, server, monkeypatch):
    monkeypatch.setenv("FEEDLOOM_REDIS", server.url)
    run_cli("import", *file_arguments)
    page = run_cli("feed", "bob", "--now", 9500, "--json").out
    counts = "4 items, 4 events, 1 follow, 0 basket rows and 0 exposure filters"
    assert run_cli("export", "--out", "backup").out == f"Exported {counts} to backup.\n"
    server.client.flushall()
    assert run_cli("import", "--restore", "backup", "--check").out.startswith(f"Checked {counts}, exported from")
    assert "either --restore or files" in run_cli("import", "--restore", "backup", *file_arguments).err
    assert server.client.dbsize() == 0
    assert run_cli("import", "--restore", "backup").out.startswith(f"Restored {counts}")
    assert run_cli("feed", "bob", "--now", 9500, "--json").out == page


def test_doctor_fails_on_a_problem(run_cli, file_arguments, server):
    run_cli("import", "--redis", server.url, *file_arguments)
    status, out, _ = run_cli("doctor", "--redis", server.url)
    assert (status, "keeps nothing on disk" in out, "events and ties" in out) == (1, True, True)
    report = json.loads(run_cli("doctor", "--redis", server.url, "--json", "--namespace", "typo").out)
    assert (report["healthy"], report["memory"]) == (False, {})
    assert "There is nothing in 'typo'" in report["findings"][-1]["message"]


def test_doctor_passes_on_warnings(run_cli):
    assert run_cli("doctor", "--redis", "memory://").status == 0
