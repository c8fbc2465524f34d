"""Workers map one snapshot, serve what a private load would, and never use a file that is not theirs or is damaged."""

import os
import random
import stat
import struct
import subprocess
import sys
import time

import fakeredis
import pytest
import redis

from feedloom import Engine, Event, Item
from feedloom.index import snapshot_cache
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.clients import get_server_address
from feedloom.storage.keys import hash_user_id
from feedloom.storage.labels import hash_tag
from tests.helpers import NOW, make_ids, make_items, make_like_events
from tests.servers import wait_until
from tests.shared_site import ITEM_COUNT, get_view, read_pages

SECRET = "confidential"
SECRET_PRICE = 12345.678


@pytest.fixture
def scans(monkeypatch):
    """A list with one entry for each read of the whole catalogue from Redis."""
    scans, load_records = [], CatalogueStore.load_records
    monkeypatch.setattr(CatalogueStore, "load_records", lambda store: scans.append(store) or load_records(store))
    return scans


def test_second_worker_maps_the_first_workers_file_and_scans_nothing(site, scans):
    first = site.start_worker()
    (path,) = site.list_files()
    inode = path.stat().st_ino
    scans.clear()
    second = site.start_worker()
    assert not scans
    assert get_view(first).catalogue.is_mapped and get_view(second).catalogue.is_mapped
    assert [path.stat().st_ino for path in site.list_files()] == [inode]
    assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)
    expected = read_pages(site.open_private_engine())
    assert all(expected) and read_pages(first) == read_pages(second) == expected


def test_another_process_maps_the_same_file(site):
    expected = site.start_worker().feed("u1", peek=True).ids
    script = (
        f"from feedloom import Engine; engine = Engine({site.server.url!r}, clock=lambda: {NOW});"
        "print(*engine.feed('u1', peek=True).ids, engine.service.runtime.replica.view.catalogue.is_mapped)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600, check=True)
    assert result.stdout.split() == [*expected, "True"]


@pytest.mark.parametrize("seed", range(2))
def test_mapped_workers_agree_with_a_private_load_after_any_changes(site, seed):
    rng, writer, worker = random.Random(seed), site.writer, site.start_worker()
    (path,) = site.list_files()
    content = path.read_bytes()

    def sample_ids():
        return make_ids(rng.sample(range(ITEM_COUNT + 30), 8))

    def make_item(item_id):
        number = rng.randrange(20)
        fields = {"title": f"recipe number{number}", "attributes": {"price": number / 2}, "embedding": [number, 1, 2]}
        return Item(item_id, f"a{number % 4}", NOW - 100 * number, 48.0, 2.0, [f"t{number}"], **fields)

    changes = [
        lambda: writer.add_items(map(make_item, sample_ids())),
        lambda: writer.remove_items(sample_ids()),
        lambda: writer.restore_items(sample_ids()),
        lambda: writer.record(Event(f"u{rng.randrange(25)}", item_id, "like") for item_id in sample_ids()),
        lambda: writer.undo(Event(f"u{rng.randrange(25)}", item_id, "like") for item_id in sample_ids()),
        lambda: writer.set_audience(f"a{rng.randrange(9)}", rng.choice(["public", "followers", "nobody"])),
    ]
    for _ in range(3):
        for change in rng.sample(changes, len(changes)):
            change()
            site.clock.now += 1
            worker.feed(None)
        late_worker = site.start_worker()
        assert get_view(worker).catalogue.is_mapped and get_view(late_worker).catalogue.is_mapped
        expected = read_pages(site.open_private_engine())
        assert read_pages(late_worker) == expected
        assert read_pages(worker) == expected
    assert path.read_bytes() == content


def test_mapped_catalogue_outgrows_its_arrays(site):
    worker = site.start_worker()
    site.writer.add_items(make_items(1500, "new", title="recipe"))
    assert read_pages(worker) == read_pages(site.start_worker()) == read_pages(site.open_private_engine())


@pytest.mark.parametrize("damage", ["checksum", "array", "pickle", "truncated", "empty", "readable"])
def test_damaged_file_is_replaced(site, damage, scans, caplog):
    first = site.start_worker()
    expected = read_pages(first)
    (path,) = site.list_files()
    content = bytearray(path.read_bytes())
    if damage in ("truncated", "empty"):
        del content[0 if damage == "empty" else len(content) // 2 :]
    elif damage != "readable":
        content[{"checksum": 0, "array": content.index(b"number3"), "pickle": -20}[damage]] ^= 1
    path.unlink()
    path.write_bytes(content)
    path.chmod(0o644 if damage == "readable" else 0o600)
    scans.clear()
    worker = site.start_worker()
    assert scans and f"Ignoring the snapshot {path}" in caplog.text
    assert get_view(worker).catalogue.is_mapped and read_pages(worker) == expected


@pytest.mark.parametrize("obstacle", ["read-only", "symlink", "file", "full"])
def test_unwritable_directory_is_not_used(site, obstacle, caplog, monkeypatch, tmp_path):
    expected = read_pages(site.start_worker())
    (path,) = site.list_files()
    directory = path.parent
    if obstacle == "read-only":
        directory.chmod(0o500)
    elif obstacle == "full":
        path.unlink()
        usage = snapshot_cache.shutil.disk_usage(directory)._replace(free=0)
        monkeypatch.setattr(snapshot_cache.shutil, "disk_usage", lambda _: usage)
    else:
        moved = directory.rename(tmp_path / "moved")
        directory.symlink_to(moved) if obstacle == "symlink" else directory.touch()
    worker = site.start_worker()
    assert not get_view(worker).catalogue.is_mapped and read_pages(worker) == expected
    assert "FEEDLOOM_SNAPSHOT_DIR" in caplog.text
    if obstacle == "read-only":
        directory.chmod(0o700)
    elif obstacle == "full":
        assert site.list_files() == []


def test_flushed_database_and_other_namespace_never_match(site):
    site.start_worker()
    assert site.start_worker(namespace="other").feed(None).ids == []
    site.server.client.flushall()
    assert site.start_worker().feed(None).ids == []
    assert site.list_files() == []


@pytest.mark.parametrize("lost_write", ["item", "event"])
@pytest.mark.parametrize("has_diverged", [False, True])
def test_snapshot_of_a_history_that_was_rolled_back_is_not_used(site, lost_write, has_diverged):
    backup = site.dump_keys()

    def write_data(item_id):
        if lost_write == "item":
            site.writer.add_items([Item(item_id, "a1")])
        else:
            site.writer.record(make_like_events("u3", item_id))

    write_data("p40")
    lost_pages = read_pages(site.start_worker())
    site.restore_keys(backup)
    if has_diverged:
        write_data("p41")
    assert read_pages(site.start_worker()) == read_pages(site.open_private_engine()) != lost_pages


def test_other_event_weights_get_their_own_file(site):
    site.start_worker()
    site.start_worker(config={"events": {"like": 7}})
    assert len(site.list_files()) == 2


@pytest.mark.parametrize("reason", ["memory", "fakeredis", "off", "not serving"])
def test_no_file_is_written(site, reason, monkeypatch):
    if reason == "off":
        monkeypatch.setenv("FEEDLOOM_SNAPSHOT_DIR", "off")
        monkeypatch.chdir(site.parent_directory.parent)
    target = {"memory": "memory://", "fakeredis": fakeredis.FakeRedis()}.get(reason, site.server.url)
    with Engine(target, clock=site.clock) as engine:
        engine.add_items(make_items(ITEM_COUNT))
        assert engine.build() if reason == "not serving" else engine.feed(None).ids
    assert list(site.parent_directory.parent.iterdir()) == []


def test_old_files_of_any_namespace_are_deleted(site, monkeypatch):
    monkeypatch.setattr(snapshot_cache, "MAX_FILE_COUNT", 4)
    directory = snapshot_cache.find_snapshot_directory()
    directory.mkdir(parents=True)

    def start_worker_beside(ages):
        for path in site.list_files():
            path.unlink()
        for name, age in ages.items():
            (directory / name).touch()
            os.utime(directory / name, (time.time() - age,) * 2)
        site.start_worker()
        return {path.name for path in site.list_files()} & ages.keys()

    assert start_worker_beside({"old.snapshot": 9e4, "old.tmp": 4e3, "new.tmp": 9, "x": 9e9 / 9}) == {"new.tmp", "x"}
    assert start_worker_beside({f"{age}.snapshot": age for age in range(5)}) == {f"{n}.snapshot" for n in range(3)}


def test_url_and_client_of_one_database_have_one_address():
    assert get_server_address("redis://user:password@localhost") == get_server_address(redis.Redis())
    assert get_server_address("redis://db.test:7000?db=2") == get_server_address(redis.Redis("db.test", 7000, 2))
    assert get_server_address("unix:///tmp/r.sock") == get_server_address(redis.Redis(unix_socket_path="/tmp/r.sock"))
    urls = ["redis://a", "redis://b", "redis://a:1", "redis://a/1", "unix:///a", "unix:///a?db=1"]
    assert len(set(map(get_server_address, urls))) == len(urls)


class TestErasure:
    ITEM_TRACES = (
        SECRET.encode(),
        b"wilhelmina",
        struct.pack("<q", hash_tag(SECRET)),
        struct.pack("<d", SECRET_PRICE),
    )
    USER_TRACE = hash_user_id("wilhelmina")[:8]

    @pytest.fixture
    def worker(self, site):
        fields = {"title": SECRET, "tags": [SECRET], "attributes": {"price": SECRET_PRICE}}
        site.writer.add_items([Item("post", "wilhelmina", **fields)])
        site.writer.record(make_like_events("wilhelmina", "p1", "p2"))
        site.writer.build()
        worker = site.start_worker()
        assert self.find_traces(site) == [*self.ITEM_TRACES, self.USER_TRACE]
        return worker

    def find_traces(self, site):
        contents = [path.read_bytes() for path in site.list_files()]
        return [trace for trace in (*self.ITEM_TRACES, self.USER_TRACE) if any(trace in data for data in contents)]

    def test_the_call_deletes_the_files_of_its_machine(self, site, worker):
        site.writer.forget_user("wilhelmina")
        assert site.list_files() == []
        assert "post" not in worker.feed(None, limit=200).ids

    @pytest.mark.parametrize("trigger", ["request", "start", "idle poll"])
    def test_another_machine_deletes_the_items(self, site, worker, trigger, monkeypatch):
        site.open_private_engine().forget_user("wilhelmina")
        assert site.list_files()
        if trigger == "idle poll":
            monkeypatch.setattr("feedloom.index.replica.COUNTER_LAG", 0.0)
            worker.executor.run(worker.service.runtime.replica.poll_while_idle(NOW))
        else:
            (worker if trigger == "request" else site.open_engine()).feed(None)
        assert set(self.find_traces(site)) <= {self.USER_TRACE}

    def test_the_next_generation_has_no_trace_and_needs_no_scan(self, site, worker, scans):
        other_machine = site.open_private_engine()
        other_machine.forget_user("wilhelmina")
        other_machine.build()
        old_view = get_view(worker)
        scans.clear()
        wait_until(lambda: worker.feed(None) and get_view(worker).manifest.name != old_view.manifest.name)
        assert not scans
        assert len(site.list_files()) == 1 and self.find_traces(site) == []
        assert get_view(worker).catalogue.is_mapped

    def test_erasure_during_the_write_deletes_the_file(self, site, worker, monkeypatch):
        site.list_files()[0].unlink()
        other_machine = site.open_private_engine()
        write_snapshot = snapshot_cache.write_snapshot

        def write_and_erase(*arguments):
            write_snapshot(*arguments)
            other_machine.forget_user("wilhelmina")

        monkeypatch.setattr(snapshot_cache, "write_snapshot", write_and_erase)
        late_worker = site.start_worker()
        assert site.list_files() == []
        assert "post" not in late_worker.feed(None, limit=200).ids


def test_preloaded_popularity_tables_are_dropped_unless_used(site, monkeypatch):
    monkeypatch.setattr("feedloom.index.counters._PRELOAD_UPDATE_COUNT", 3)
    worker = site.start_worker(
        config={"surfaces": {"home": {"nominators": {"trending": {}}, "ranker": {"kind": "merged"}}}}
    )
    counters = get_view(worker).counters
    preloaded = counters.popularity_tables.copy()
    for index in range(3):
        worker.record(make_like_events("u40", f"p{index}"))
        worker.feed(None)
    ((key, table),) = counters.popularity_tables.items()
    assert len(preloaded) > 1 and table is preloaded[key]
