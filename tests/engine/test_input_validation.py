import math
from datetime import UTC, datetime

import pytest

from feedloom import ConfigError, Engine, Event, InputError, Item, StorageError
from tests.helpers import NOW, make_items, make_like_events

UNUSUAL_IDS = ["a:b", "{a}", "}{", "*", "[a-z]?", "007", "7", " ", "\0", "a\nb", "é", "e\u0301", "日本語🙂", "x" * 1024]


@pytest.mark.parametrize(
    ("invalid_record", "message"),
    [
        (Item(""), r"items\[5000\].*id is empty"),
        (Item("x", lat=91, lon=0), r"items\[5000\].*lat must be between -90 and 90"),
        (Item("x", lat=0), r"items\[5000\].*lon"),
        (Item("x", quality=math.nan), r"items\[5000\].*quality"),
        (Item("x", created=NOW * 1000), r"items\[5000\].*created looks like milliseconds"),
        (Item("x", tags="food"), r"items\[5000\].*tags must be a list"),
        (Item("x" * 1025), r"items\[5000\].*id is longer than 1024"),
        ({"id": "x"}, r"items\[5000\].*Item"),
        (Event("", "x"), r"events\[5000\].*user is empty"),
        (Event("u", 1.5), r"events\[5000\].*item must be a string or an integer"),
        (Event("u", "\ud800"), r"events\[5000\].*item holds a lone surrogate"),
        (Event("u", "x", "lik"), r"events\[5000\].*type.*'lik'.*like"),
        (Event("u", "x", time=NOW * 1000), r"events\[5000\].*time looks like milliseconds"),
        (Event("u", "x", time=math.nan), r"events\[5000\].*time"),
        (Event("u", "x", time=datetime(2026, 1, 1)), r"events\[5000\].*time has no time zone"),
    ],
)
def test_invalid_record_is_identified_and_its_batch_is_not_written(make_engine, client, invalid_record, message):
    engine = make_engine()
    call, valid_records = (
        (engine.record, make_like_events("u", *range(5000)))
        if isinstance(invalid_record, Event)
        else (engine.add_items, make_items(5000))
    )
    with pytest.raises(InputError, match=message):
        call(iter([*valid_records, invalid_record]))
    assert not list(client.scan_iter())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surface": "hom"}, "no surface 'hom'.*home"),
        ({"limit": -1}, "limit must be an integer"),
        ({"limit": 1001}, "limit must be an integer from 0 to 1,000"),
        ({"location": (0, math.inf)}, "location: lon"),
        ({"location": (0,)}, r"location must be \(latitude, longitude\)"),
        ({"exclude": "p1"}, "exclude must be a list"),
        ({"items": range(10**9)}, "items has more than 1,000 entries"),
        ({"cursor": "nonsense"}, "cursor is not one that a page gave"),
        ({"limt": 3}, "no argument 'limt'.*limit"),
    ],
)
def test_invalid_argument_is_named_in_the_error(options, message):
    with Engine("memory://") as engine, pytest.raises(InputError, match=message):
        engine.feed("ann", **options)


def test_ids_may_contain_any_characters(make_engine):
    engine = make_engine()
    engine.add_items(Item(name, name, tags=[name], title=name) for name in UNUSUAL_IDS)
    for name, other in zip(UNUSUAL_IDS, UNUSUAL_IDS[1:] + UNUSUAL_IDS[:1], strict=True):
        engine.follow(name, other)
    for name, other in zip(UNUSUAL_IDS, UNUSUAL_IDS[1:] + UNUSUAL_IDS[:1], strict=True):
        assert [(entry.id, entry.title) for entry in engine.feed(name, "following").entries] == [(other, other)]
        assert engine.feed(None, tags=[name]).ids == [name]


def test_an_integer_id_is_its_decimal_string_and_a_time_may_be_a_datetime(make_engine):
    engine = make_engine()
    engine.add_items([Item(7, 8, datetime.fromtimestamp(NOW - 5, UTC))])
    engine.follow("9", "8")
    assert engine.feed(9, "following").ids == ["7"]
    assert engine.get_items(["7"])[0].created == NOW - 5


def test_adding_again_replaces_the_fields_but_keeps_an_omitted_creation_time(make_engine, clock):
    engine = make_engine()
    engine.add_items([Item("p", "ann", tags=["x"], title="First")])
    clock.now += 100
    engine.add_items([Item("p", "bob")])
    engine.update_item("p", quality=0.5)
    (item,) = engine.get_items(["p"])
    assert (item.author, item.created, list(item.tags), item.title, item.quality) == ("bob", NOW, [], None, 0.5)
    assert engine.feed(None, tags=["x"]).ids == []


def test_namespaces_are_isolated_from_each_other_and_from_application_keys(make_engine, client):
    client.set("feedloom", "the application's")
    namespaces = ["a", "a:{c}", "a*", "A"]
    for namespace in namespaces:
        engine = make_engine(namespace=namespace)
        engine.add_items([Item(namespace, "cy")])
        engine.record(make_like_events("bob", namespace))
        engine.build()
    make_engine(namespace="a*").forget_user("cy")
    assert [make_engine(namespace=namespace).feed("ann").ids for namespace in namespaces] == [
        ["a"],
        ["a:{c}"],
        [],
        ["A"],
    ]
    assert client.get("feedloom") == b"the application's"
    assert all(key.startswith(b"feedloom:") for key in set(client.scan_iter()) - {b"feedloom"})


def test_a_namespace_in_a_newer_format_is_refused(make_engine, client):
    client.set("feedloom:test:{c}:format", 99)
    for call in (lambda engine: engine.feed("ann"), lambda engine: engine.add_items(make_items(1))):
        with pytest.raises(StorageError, match=r"format 99.*upgrade feedloom"):
            call(make_engine())
    assert len(set(client.scan_iter())) == 1


@pytest.mark.parametrize("options", [{"decode_responses": True}, {"protocol": 2}, {"protocol": 3}])
def test_the_applications_client_may_have_any_settings_and_stays_open(server, options):
    client = type(server.client).from_url(server.url, **options)
    with Engine(client) as engine:
        engine.add_items(make_items(3, created=None))
        engine.record(make_like_events("bob", "p0", "p1", time=None))
        engine.build()
        assert len(engine.feed("ann").ids) == 3
    assert client.ping()


def test_embedded_engines_are_private():
    with Engine("memory://") as first_engine, Engine("memory://") as other:
        first_engine.add_items(make_items(1, created=None))
        assert (first_engine.feed(None).ids, other.feed(None).ids) == (["p0"], [])


@pytest.mark.parametrize("target", [None, "localhost", "http://localhost"])
def test_a_target_that_is_not_redis_is_refused(target):
    with pytest.raises(ConfigError, match="redis"):
        Engine(target)
