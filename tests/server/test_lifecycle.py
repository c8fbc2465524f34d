import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from feedloom import ConfigError
from feedloom.cli import main
from feedloom.server import ServerSettings, state
from tests.server.live_server import get_metric_value, run_server_process
from tests.servers import start_redis_server, wait_until

FRESH_CONFIG = "[surfaces.home]\nnominators = { fresh = {} }\n"
BLOCKING_PLUGIN = """
import pathlib, time
from feedloom.plugins import Nominator, register

@register("blocking")
class BlockingNominator(Nominator):
    directory: str

    def nominate(self, context):
        pathlib.Path(self.directory, "entered").touch()
        while not pathlib.Path(self.directory, "released").exists():
            time.sleep(0.01)
        return {"p1": 1.0}
"""


def test_metrics_count_pages_stages_and_nominators(api):
    api.add_posts(5)
    api.get_feed_ids("bob", limit=2)
    api.get_feed_ids("bob", limit=2, peek=True)
    assert [get_metric_value(api, "pages_total", surface="home", kind=kind) for kind in ("served", "peek")] == [1, 1]
    assert get_metric_value(api, "stage_items_total", stage="nominator:fresh") == 5 + 3
    assert [get_metric_value(api, "stage_seconds_count", stage=stage) for stage in ("nominator:fresh", "claim")] == [
        2,
        1,
    ]
    assert (
        get_metric_value(api, "served_items_total") == get_metric_value(api, "source_items_total", source="fresh") == 2
    )
    assert get_metric_value(api, "http_requests_total", route="/v1/feed", status="200") == 2


def test_metric_labels_contain_no_request_text(api):
    api.get("/sesame")
    api.post("/v1/feed", json={"user": "sesame", "surface": "sesame"})
    api.post("/v1/predictors/sesame/all_items", json={})
    assert "sesame" not in api.get("/metrics").text
    assert get_metric_value(api, "http_requests_total", status="404") == 2
    assert get_metric_value(api, "http_requests_total", route="/v1/feed", status="422") == 1


def test_redis_outage_fails_readiness_but_not_liveness_and_recovers(start_app):
    with start_redis_server() as redis:
        redis.kill()
        api = start_app({"predictors": {"shop": {"matrices": {"users": {}}}}}, f"{redis.url}?socket_timeout=0.3")
        assert [api.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        for path in ("feed", "predictors/shop/all_items"):
            response = api.post(f"/v1/{path}", json={})
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        redis.start()
        api.add_posts(1)

        with redis.suspend_process():
            assert api.post("/v1/feed", json={}).status_code == 503
        assert api.get_feed_ids("bob") == ["p0"]


def test_valid_config_change_is_reloaded_and_invalid_one_is_rejected(start_app, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(state, "CONFIG_POLL_SECONDS", 0.02)
    (file_path := tmp_path / "feed.toml").write_text(FRESH_CONFIG)
    api = start_app(str(file_path))
    api.add_posts(3)

    def replace_config(text):
        (temporary_file := tmp_path / "draft").write_text(text)
        temporary_file.replace(file_path)

    replace_config(FRESH_CONFIG.replace("{}", "{ limit = 1 }") + "[predictors.shop.matrices.users]\n")
    wait_until(lambda: get_metric_value(api, "config_reloads_total", outcome="loaded"))
    assert api.get_feed_ids(None) == ["p0"]
    assert api.post_ok("predictors/shop/all_items", {}) == {"result": []}

    replace_config(FRESH_CONFIG.replace("{}", "{ limti = 2 }"))
    wait_until(lambda: get_metric_value(api, "config_reloads_total", outcome="refused"))
    assert api.get_feed_ids(None) == ["p0"]
    assert "did you mean 'limit'?" in caplog.text
    assert api.post("/v1/reload", json={}).json()["error"]["code"] == "invalid_config"

    replace_config(FRESH_CONFIG)
    api.post_ok("reload", {})
    assert len(api.get_feed_ids(None)) == 3


def test_workers_share_metrics_and_a_page_log_and_finish_their_requests_on_sigterm(server, tmp_path):
    (tmp_path / "blocking.py").write_text(BLOCKING_PLUGIN)
    blocking_surface = f"[surfaces.slow.nominators.blocking]\ndeadline = '60s'\ndirectory = '{tmp_path}'\n"
    (config := tmp_path / "feed.toml").write_text(FRESH_CONFIG + blocking_surface)
    page_log = tmp_path / "pages.jsonl"
    plugins = {"FEEDLOOM_PLUGINS": "blocking"}
    options = "--redis", server.url, "--config", config, "--workers", 2, "--page-log", page_log
    with (
        run_server_process("serve", *options, path=tmp_path, **plugins) as (process, url),
        httpx2.Client(base_url=url, headers={"Connection": "close"}, trust_env=False, timeout=60) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        client.post("/v1/items", json=[{"id": "p1"}, {"id": "p2"}])
        users = []

        def have_both_workers_served():
            batch = [f"u{len(users) + index}" for index in range(8)]
            users.extend(pool.map(lambda user: client.post("/v1/feed", json={"user": user}) and user, batch))
            (metrics_directory,) = tmp_path.glob("feedloom-metrics-*")
            return (
                sum(b"feedloom_pages" in file_path.read_bytes() for file_path in metrics_directory.glob("*.series"))
                == 2
            )

        wait_until(have_both_workers_served)
        assert [get_metric_value(client, "pages_total", kind="served") for _ in range(4)] == [len(users)] * 4
        rows = [json.loads(line) for line in page_log.read_text().splitlines()]
        assert sorted(row["user"] for row in rows) == sorted(users * 2)

        in_flight = pool.submit(client.post, "/v1/feed", json={"surface": "slow"})
        wait_until((tmp_path / "entered").exists)
        process.terminate()
        wait_until(lambda: is_refusing_connections(client))
        (tmp_path / "released").touch()
        assert [entry["id"] for entry in in_flight.result().json()["entries"]] == ["p1"]
        assert process.wait(60) == 0
    assert not list(tmp_path.glob("feedloom-metrics-*"))


def is_refusing_connections(client):
    try:
        client.get("/healthz", timeout=0.3)
    except httpx2.TransportError:
        return True
    return False


def test_request_exceeding_shutdown_timeout_gets_503(server, tmp_path, capfd):
    override = "import feedloom.server.runner as runner\nrunner.SHUTDOWN_TIMEOUT_SECONDS = 0.2\n"
    (tmp_path / "blocking.py").write_text(BLOCKING_PLUGIN + override)
    (config := tmp_path / "feed.toml").write_text(
        f"[surfaces.home.nominators.blocking]\ndeadline = '60s'\ndirectory = '{tmp_path}'\n"
    )
    options = "--redis", server.url, "--config", config
    with (
        run_server_process("serve", *options, path=tmp_path, FEEDLOOM_PLUGINS="blocking") as (process, url),
        ThreadPoolExecutor(1) as pool,
    ):
        in_flight = pool.submit(httpx2.post, f"{url}/v1/feed", json={}, trust_env=False, timeout=60)
        wait_until((tmp_path / "entered").exists)
        process.terminate()
        response = in_flight.result()
        (tmp_path / "released").touch()
        assert process.wait(60) == 0
    assert response.status_code == 503
    assert (response.json()["error"]["code"], response.headers["Retry-After"]) == ("unavailable", "1")
    assert "Traceback" not in capfd.readouterr().err


def test_config_from_pipe_is_rejected():
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor), open(write_descriptor, "w"), pytest.raises(ConfigError, match="must be a regular file"):
        ServerSettings("memory://", f"/dev/fd/{read_descriptor}")


def test_invalid_host_name_is_reported(capsys, monkeypatch):
    monkeypatch.setenv("FEEDLOOM_API_KEY", "0123456789abcdef")
    assert main(["serve", "--redis", "memory://", "--host", "é" * 70]) == 1
    assert "the host name cannot be resolved" in capsys.readouterr().err


def test_startup_errors_are_reported(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FEEDLOOM_API_KEY", raising=False)
    (empty_file := tmp_path / "keys").touch()
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        for options, expected_message in [
            ([], "cannot listen on port"),
            (["--api-key-file", str(empty_file)], "holds no API key"),
            (["--page-log", str(tmp_path / "absent" / "pages.jsonl")], "there is no directory"),
        ]:
            assert main(["serve", "--redis", "memory://", "--port", str(bound_socket.getsockname()[1]), *options]) == 1
            assert expected_message in capsys.readouterr().err


def test_changed_model_file_is_reloaded(start_app, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "CONFIG_POLL_SECONDS", 0.02)

    def write_model(leaf):
        trees = [{"splits": [], "leaves": [leaf]}]
        (tmp_path / "m.json").write_text(json.dumps({"sources": [], "custom": [], "features": ["age"], "trees": trees}))

    write_model(0.0)
    (file_path := tmp_path / "feed.toml").write_text(FRESH_CONFIG + 'ranker = { kind = "learned", model = "m.json" }\n')
    api = start_app(str(file_path))
    api.add_posts(1)
    write_model(1.0)
    wait_until(lambda: api.post_ok("feed", {"user": None})["entries"][0]["score"] > 2)
