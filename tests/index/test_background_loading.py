"""A large view is replaced while requests use it, and they see every catalogue change meanwhile."""

import asyncio
import threading

import pytest

from feedloom import AsyncEngine, Item
from feedloom.errors import StorageError
from feedloom.index import replica
from feedloom.index.view_loader import ViewLoader
from tests.helpers import DAY, NOW, make_items, make_like_events
from tests.servers import wait_until
from tests.shared_site import get_view, read_pages

TIMEOUT_SECONDS = 60


@pytest.fixture
def pause_loads(monkeypatch):
    """Return a function that pauses each later load after it has its catalogue, and returns (is_paused, resume)."""
    is_paused, resume = threading.Event(), threading.Event()
    create_view = ViewLoader.create_view

    def create_view_and_wait(*arguments):
        view = yield from create_view(*arguments)
        is_paused.set()
        assert resume.wait(TIMEOUT_SECONDS)
        return view

    def pause_loads():
        monkeypatch.setattr(ViewLoader, "create_view", create_view_and_wait)
        return is_paused, resume

    yield pause_loads
    resume.set()


def publish_generation(site):
    site.writer.record(make_like_events("u30", "p5", "p70", "p71") + make_like_events("u31", "p5", "p70"))
    site.writer.build()
    site.clock.now += 1
    return site.server.client.get(site.writer.service.runtime.keys.generation_key).decode()


def list_ids(engine):
    return engine.feed(None, pins={"p3": 1, "late": 2}).ids


@pytest.mark.parametrize("has_snapshots", [True, False])
def test_requests_do_not_wait_for_a_generation(site, pause_loads, has_snapshots, monkeypatch):
    if not has_snapshots:
        monkeypatch.setenv("FEEDLOOM_SNAPSHOT_DIR", "off")
    worker = site.start_worker()
    read_pages(worker)
    generation = publish_generation(site)
    is_paused, resume = pause_loads()
    assert "p3" in list_ids(worker) and is_paused.wait(TIMEOUT_SECONDS)
    site.writer.remove_items(["p3"])
    site.writer.add_items([Item("late", lat=48, lon=2)])
    site.writer.record(make_like_events("u32", "late", "p80"))
    assert {"p3", "late"} & set(list_ids(worker)) == {"late"}
    assert get_view(worker).manifest.name != generation
    resume.set()
    wait_until(lambda: get_view(worker).manifest.name == generation)
    assert get_view(worker).catalogue.word_index is not None
    assert get_view(worker).catalogue.is_mapped == has_snapshots and len(site.list_files()) == has_snapshots
    assert read_pages(worker) == read_pages(site.open_private_engine())


@pytest.mark.parametrize("call", ["warm", "build", "build before serving"])
def test_warm_and_an_engines_own_build_wait_for_the_generation(site, call):
    worker = site.writer if call == "build before serving" else site.start_worker()
    publish_generation(site)
    worker.warm() if call == "warm" else worker.build()
    assert read_pages(worker) == read_pages(site.open_private_engine())


def test_nearly_full_catalogue_is_replaced_before_a_request_has_to_enlarge_it(site):
    worker = site.start_worker()
    catalogue = get_view(worker).catalogue
    site.writer.add_items(make_items(len(catalogue.items) - len(catalogue.row_index) - 100, "new"))
    worker.feed(None)
    wait_until(lambda: get_view(worker).catalogue is not catalogue)
    assert get_view(worker).catalogue.is_mapped and not get_view(worker).catalogue.is_nearly_full()
    assert read_pages(worker) == read_pages(site.open_private_engine())


def test_request_loads_the_generation_after_repeated_background_failures(site, monkeypatch, caplog):
    worker = site.start_worker()
    generation = publish_generation(site)

    def fail_switch(*_):
        raise StorageError("injected failure")

    monkeypatch.setattr(replica.Replica, "_switch_view", fail_switch)
    wait_until(lambda: worker.feed(None) and get_view(worker).manifest.name == generation)
    assert "injected failure" in caplog.text
    assert read_pages(worker) == read_pages(site.open_private_engine())


def test_async_engine_loads_off_the_event_loop(site, pause_loads):
    async def serve_during_load():
        async with AsyncEngine(site.server.url, clock=site.clock) as worker, asyncio.timeout(TIMEOUT_SECONDS):
            await worker.warm()
            generation = publish_generation(site)
            is_paused, resume = pause_loads()
            while not is_paused.is_set():
                await worker.feed(None)
            assert (await worker.feed("u1", peek=True)).ids and get_view(worker).manifest.name != generation
            resume.set()
            while get_view(worker).manifest.name != generation:
                await worker.feed(None)
            return (await worker.feed("u1", peek=True)).ids

    assert asyncio.run(serve_during_load()) == site.open_private_engine().feed("u1", peek=True).ids


def test_catalogue_that_is_loaded_in_batches_gives_the_same_pages(site, monkeypatch):
    site.writer.remove_items(["p7"])
    site.writer.record(make_like_events("u1", *[f"unlisted{index}" for index in range(9)], time=NOW - DAY))
    expected = read_pages(site.open_private_engine())
    monkeypatch.setattr("feedloom.index.catalogue._LOAD_BATCH_SIZE", 7)
    assert read_pages(site.open_private_engine()) == expected
