import sys
import time
from contextlib import closing

import pytest

from feedloom import ConfigError, Engine, Event, Item
from feedloom.streaming.refit_scheduler import RefitScheduler
from feedloom.streaming.settings import WorkerSettings
from tests.helpers import DAY, MINUTE
from tests.kafka import run_worker_process
from tests.servers import wait_until


def poll_until_finished(scheduler, engine):
    deadline = time.monotonic() + 120
    while scheduler.is_running:
        assert time.monotonic() < deadline
        time.sleep(0.02)
        scheduler.poll(engine)


def test_one_worker_refits_at_a_time_even_after_the_interval(server):
    settings = WorkerSettings(redis_url=server.url, refit_interval_seconds=0.001)
    command = [sys.executable, "-c", "import time; time.sleep(60)"]
    with (
        settings.create_engine() as engine,
        closing(RefitScheduler(settings, command)) as first,
        closing(RefitScheduler(settings, command)) as second,
    ):
        first.poll(engine)
        time.sleep(0.01)
        second.poll(engine)
        assert (first.is_running, second.is_running) == (True, False)


def test_refit_command_runs_once_an_interval_and_skips_a_small_log(server, capfd):
    settings = WorkerSettings(redis_url=server.url, namespace="shop", refit_interval_seconds=3600)
    with settings.create_engine() as engine, closing(RefitScheduler(settings)) as scheduler:
        engine.record([Event("bob", "gig", "click")])
        scheduler.poll(engine)
        poll_until_finished(scheduler, engine)
        assert "Skipped: the log is too small" in capfd.readouterr().out
        scheduler.poll(engine)
        assert not scheduler.is_running
        assert engine.list_deployments() == []


def test_worker_process_deploys_a_winning_refit_as_a_variant(server):
    """The deployed surface serves the newest item first, and users click only the oldest."""
    start = time.time() - DAY
    options = f"--requests 320 --trials 1 --no-new-nominators --simulation-redis {server.url}"
    with Engine(server.url) as engine:
        engine.add_items(Item(f"p{i}", created=start - DAY + i, quality=0.9 if i == 0 else 0.1) for i in range(4))
        engine.record(Event(f"u{n}", "p0", "click", start + n * MINUTE) for n in range(750))
        engine.deploy({"surfaces": {"home": {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}}})
        arguments = "--redis", server.url, "--build-every", "never", "--refit-every", "1h", "--refit-options", options
        with run_worker_process(*arguments) as process:
            wait_until(lambda: process.poll() is not None or len(engine.list_deployments()) == 2, seconds=300)
        variants = engine.get_deployed_config()["surfaces"]["home"]["variants"]
    assert {name: table["traffic"] for name, table in variants.items()} == {"control": 90, "refit": 10}
    with Engine(server.url) as engine:
        assert [engine.feed("reader", peek=True, variant=name).ids[0] for name in ("control", "refit")] == ["p3", "p0"]


def test_refit_needs_a_worker_that_follows_deployments(server):
    with pytest.raises(ConfigError, match="omit --config"):
        WorkerSettings(redis_url=server.url, config_path="feed.toml", refit_interval_seconds=3600)
