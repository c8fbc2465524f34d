"""After a build, erased content is absent from the serialized keys, which are what a snapshot holds."""

import pytest

from feedloom import Engine, Event, Item
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.change_log import START_POSITION
from feedloom.storage.keys import Keyspace, get_partition, hash_item_id, hash_user_id
from tests.helpers import DAY, NOW, get_source_scores, make_ids, make_items, make_like_events
from tests.interleaving import PausedCall

SECRET = "confidential"


@pytest.fixture
def open_engine(server, clock):
    server.client.config_set("rdbcompression", "no")  # compression could split a search pattern
    engines = []

    def open_engine(config=None):
        engines.append(Engine(server.url, config=config, clock=clock))
        return engines[-1]

    yield open_engine
    for engine in engines:
        engine.close()
    server.client.config_set("rdbcompression", "yes")


def find_keys(server, pattern, match="*"):
    return [key for key in server.client.scan_iter(match) if pattern in server.client.dump(key)]


def pack_key(item):
    return hash_item_id(item).to_bytes(8, "little", signed=True)


@pytest.mark.parametrize("later_write_count", [0, 1, 150])
def test_forgotten_users_items_and_audience_leave_no_bytes(server, open_engine, later_write_count):
    engine = open_engine()
    engine.set_audience("wilhelmina", "followers")
    engine.add_items([Item("post", "wilhelmina", title=f"{SECRET} draft", tags=[SECRET])])
    engine.update_item("post", title=SECRET)
    engine.follow("bob", "wilhelmina")
    assert engine.feed("bob", request_id="first").ids == ["post"]
    assert find_keys(server, SECRET.encode())
    engine.forget_user("wilhelmina")
    for item in make_items(later_write_count):
        engine.add_items([item])
    engine.build()
    assert find_keys(server, SECRET.encode()) == find_keys(server, b"wilhelmina") == []
    assert len(open_engine().feed(None, limit=200).ids) == later_write_count


def test_earlier_version_of_a_reassigned_item_leaves_no_bytes(server, open_engine):
    engine = open_engine()
    engine.add_items([Item("post", "wilhelmina", title=SECRET)])
    engine.add_items([Item("post", "bob")])
    engine.forget_user("wilhelmina")
    engine.build()
    assert find_keys(server, SECRET.encode()) == []


def test_expired_item_leaves_no_bytes(server, open_engine, clock):
    engine = open_engine({"retention": {"items": "1d"}})
    engine.add_items([Item("old", title=SECRET), Item("new", created=NOW + 2 * DAY)])
    clock.now += 2 * DAY
    engine.build()
    assert find_keys(server, SECRET.encode()) == []


def test_deleted_basket_leaves_no_bytes(server, open_engine):
    engine, reader = open_engine(), open_engine()
    engine.add_baskets({"deleted": ["milk", SECRET]})
    assert reader.feed(None, "cart", items=["milk"]).ids == [SECRET]
    engine.add_baskets({"first": ["milk", "bread"]})
    engine.add_baskets({"deleted": []})
    engine.add_baskets({"second": ["milk", "tea"]})
    engine.build()
    assert find_keys(server, pack_key(SECRET), "*{b}*") == []
    assert {entry.id for entry in reader.feed(None, "cart", items=["milk"]).entries if "cart" in entry.sources} == {
        "bread",
        "tea",
    }


def test_outbox_keeps_only_the_events_recorded_during_the_build(server, open_engine):
    config = {"surfaces": {"home": {"nominators": {"trending": {}}}}}
    engine, writer = open_engine(config), open_engine(config)
    digest = hash_user_id("wilhelmina")
    neighbour = next(
        user for user in map(str, range(999)) if get_partition(hash_user_id(user)) == get_partition(digest)
    )
    engine.add_items(make_items(2))
    engine.record(make_like_events("wilhelmina", "p0"))
    engine.forget_user("wilhelmina")

    def record_after_scan(stage, done, total):
        if stage == "reading events" and done == total:
            writer.record([Event(neighbour, "p1", "like")])

    engine.build(progress=record_after_scan)
    assert find_keys(server, digest[:8], "*:outbox*") == []
    assert list(get_source_scores(open_engine(config).feed(None), "trending")) == ["p1"]


def test_reader_behind_the_trimmed_entries_reloads(make_engine):
    engine, reader = make_engine(), make_engine()
    engine.add_items([Item("post", "ann"), Item("removed", "bob")])
    assert len(reader.feed(None).ids) == 2
    engine.remove_items(["removed"])
    engine.forget_user("ann")
    engine.add_items([Item("later", "bob")])
    engine.build()
    assert reader.feed(None).ids == ["later"]


def test_reader_follows_the_log_across_an_erasure_an_expiry_and_a_build(make_engine, clock):
    engine, reader = make_engine({"retention": {"items": "1d"}}), make_engine(nominators={"fresh": {}})
    engine.add_items([*make_items(40), Item("post", "ann"), Item("old", created=NOW - 2 * DAY)])
    assert len(reader.feed(None, limit=100).ids) == 42
    catalogue = reader.service.runtime.replica.view.catalogue
    engine.add_items([Item("unseen", "ann", title=SECRET), Item("hidden", "cy"), Item("brief", created=NOW - 2 * DAY)])
    engine.update_item("p1", title="first")
    engine.update_item("p1", title="second")
    engine.remove_items(["p0"])
    engine.set_audience("cy", "nobody")
    engine.forget_user("ann")
    engine.build()
    titles = {entry.id: entry.title for entry in reader.feed(None, limit=100).entries}
    assert titles == dict.fromkeys(make_ids(range(2, 40))) | {"p1": "second"}
    assert reader.service.runtime.replica.view.catalogue is catalogue


def test_redacted_log_has_no_erased_content_or_expired_id(server, open_engine):
    engine = open_engine({"retention": {"items": "1d"}})
    engine.add_items([*make_items(40), Item(f"{SECRET}-id", created=NOW - 2 * DAY)])
    engine.add_items([Item("post", "wilhelmina", title=SECRET)])
    engine.forget_user("wilhelmina")
    engine.build()
    assert server.client.xlen(engine.service.runtime.items.log.stream) > 3
    assert find_keys(server, SECRET.encode(), "*:changes") == find_keys(server, b"wilhelmina") == []


@pytest.mark.parametrize("interruption", ["none", "write", "reset", "crash"])
def test_trim_in_several_batches_keeps_the_later_entries(make_engine, client, interruption):
    engine, log = make_engine(), CatalogueStore(Keyspace("test")).log
    for batch in range(14):
        engine.add_items(make_items(50, f"batch{batch}-", title="x" * 4000))
    (first, _), (second, _), *_ = client.xrange(log.stream)
    trim = PausedCall(engine, log.trim_entries(second))
    assert not trim.run_trips(1)
    if interruption == "reset":
        client.delete(log.head)
    if interruption in ("write", "reset"):
        engine.add_items([Item("concurrent")])
    expected = client.xrange(log.stream, "-" if interruption == "reset" else second)
    if interruption == "crash":
        assert client.ttl(log.stream + ":copy") > 0
        trim = PausedCall(engine, log.trim_entries(second))
    trim.run_trips()
    if interruption == "reset":  # positions restarted, so the only entry is before `second`
        expected = []
    assert client.xrange(log.stream) == expected
    assert client.ttl(log.stream) < 0 and not client.exists(log.stream + ":copy")
    assert not engine.executor.run(log.read_entries(START_POSITION)).is_contiguous
    assert engine.executor.run(log.read_entries(first)).is_contiguous == (interruption != "reset")
    engine.add_items([Item("later")])
    assert "later" in make_engine().feed(None, pins={"later": 1}).ids
