"""Undoing a user's events, and exporting and erasing their data."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom import Engine, Event, InputError, Item
from feedloom.storage.keys import hash_user_id
from tests.helpers import DAY, HOUR, MINUTE, NOW, make_ids, make_items, make_like_events

FRESH_SURFACE = {"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}}
USER = "wilhelmina"


def populate_engine(engine):
    engine.add_items(make_items(20, author=lambda n: f"a{n % 5}", tags=lambda n: [f"t{n % 3}"]))
    engine.record(
        like for n in range(8) for like in make_like_events(f"u{n}", *make_ids(range(n, n + 4)), time=NOW - 30)
    )


def get_approximate_feeds(engine, convert_score=pytest.approx):
    """Return the ids, scores and source scores of several users' next pages."""
    pages = [engine.feed(user, peek=True) for user in ("u0", "u5", "bob", None)]
    return [
        [(entry.id, convert_score(entry.score), convert_score(entry.sources)) for entry in page.entries]
        for page in pages
    ]


def get_exact_feeds(engine):
    return get_approximate_feeds(engine, lambda value: value)


@pytest.mark.parametrize("build_between", [False, True])
def test_undone_like_has_no_effect_on_feeds(make_engine, build_between):
    baseline, undone = make_engine(namespace="plain"), make_engine(namespace="undone")
    for engine in (baseline, undone):
        populate_engine(engine)
        engine.build()
    undone.record(make_like_events("u0", "p19", "p9") + make_like_events("bob", "p3"))
    assert get_exact_feeds(undone) != get_approximate_feeds(baseline)
    if build_between:
        undone.build()
    undone.undo([Event("u0", "p19", "like"), *make_like_events("u0", "p9"), *make_like_events("bob", "p3")])
    if build_between:
        undone.build()
    assert get_exact_feeds(undone) == get_approximate_feeds(baseline)
    assert not undone.is_known("bob")


EVENTS = st.builds(
    Event,
    st.sampled_from(["u0", "bob"]),
    st.sampled_from(make_ids([8, 9, 19])),
    st.sampled_from(["like", "view", "dislike"]),
    st.sampled_from([NOW - 2, NOW - 1]),
)


@given(st.lists(st.tuples(st.booleans(), EVENTS), max_size=8))
def test_undo_and_record_commute(steps):
    with Engine("memory://", clock=lambda: NOW) as baseline, Engine("memory://", clock=lambda: NOW) as modified:
        populate_engine(baseline)
        populate_engine(modified)
        baseline.record(event for is_recorded, event in steps if is_recorded and (False, event) not in steps)
        for is_recorded, event in steps:
            (modified.record if is_recorded else modified.undo)([event])
            modified.feed(None)
        assert get_exact_feeds(modified) == get_approximate_feeds(baseline)


def test_an_undone_event_stays_undone_but_a_new_like_counts(make_engine, clock):
    engine = make_engine(**FRESH_SURFACE)
    engine.add_items(make_items(1))
    engine.record(make_like_events("bob", "p0"))
    engine.undo([Event("bob", "p0", "like")])
    engine.record(make_like_events("bob", "p0"))
    assert engine.feed("bob", peek=True).ids == ["p0"]
    clock.now += 1
    engine.record([Event("bob", "p0", "like")])
    assert engine.feed("bob", peek=True).ids == []
    with pytest.raises(InputError, match="reset_exposure"):
        engine.undo([Event("bob", "p0", "impression")])


@pytest.mark.parametrize("exposure", ["served", "impressed"])
def test_reset_exposure_affects_one_user_and_keeps_acted_items_excluded(make_engine, exposure):
    engine = make_engine(**FRESH_SURFACE, exposure=exposure)
    engine.add_items(make_items(3))
    for user in ("bob", "cy"):
        engine.feed(user)
    engine.record([*make_like_events("bob", "p1"), Event("bob", "p2", "impression")])
    engine.reset_exposure("bob")
    assert engine.seen("bob", make_ids(range(3))) == [False] * 3
    assert (engine.feed("bob").ids, engine.feed("cy").ids) == (["p0", "p2"], [])


@pytest.fixture
def engine(make_engine):
    """An engine in which USER has every kind of stored data."""
    engine = make_engine()
    populate_engine(engine)
    engine.add_items([Item("hers", USER, NOW - HOUR, 1.25, 2.5, ["diary"], title="Dear diary", attributes={"x": "y"})])
    engine.record(
        [
            *make_like_events(USER, "p1", "p2", time=NOW - 9),
            Event(USER, "p3", "impression"),
            *make_like_events("u1", "hers"),
        ]
    )
    engine.undo(make_like_events(USER, "p2", time=NOW - 9))
    engine.follow(USER, "a1", "a2")
    engine.follow("bob", USER, "a3")
    engine.block(USER, "a4")
    engine.block("u2", USER)
    engine.set_interests(USER, ["beekeeping"])
    engine.set_user_attributes(USER, {"age": 41})
    engine.mute(USER, words=["wasps"])
    engine.set_audience(USER, "followers")
    engine.build()
    engine.feed(USER, limit=2, request_id="r")
    engine.feed("bob", "following", request_id="r")
    return engine


def test_export_user_returns_all_and_only_that_users_data(engine):
    export = json.loads(json.dumps(engine.export_user(USER), allow_nan=False))
    (item,) = export.pop("items")
    assert (item["id"], item["title"], item["lat"], item["attributes"]) == ("hers", "Dear diary", 1.25, {"x": "y"})
    assert [(row["surface"], row["position"]) for row in export.pop("served")] == [("home", 1), ("home", 2)]
    assert export == {
        "user": USER,
        "events": [{"item": "p1", "type": "like", "time": NOW - 9}],
        "follows": ["a1", "a2"],
        "blocks": ["a4"],
        "interests": ["beekeeping"],
        "attributes": {"age": 41},
        "mutes": {"authors": [], "tags": [], "words": ["wasps"], "reposts_by": []},
        "audience": "followers",
        "suspended": False,
        "exposures": 3,
        "impressions": [{"item": "p3", "time": NOW}],
    }


def test_erasure_is_immediately_visible_to_other_engines(engine, make_engine):
    other = make_engine()
    assert "hers" in other.feed("bob", "following").ids
    engine.forget_user(USER)
    assert other.export_user(USER) == other.export_user("stranger") | {"user": USER}
    assert "hers" not in other.feed("bob", "following").ids
    assert (other.get_items(["hers"]), other.export_user("bob")["follows"]) == ([None], ["a3"])
    assert other.feed(USER, peek=True).entries == other.feed("stranger", peek=True).entries
    assert not other.feed(USER, request_id="r").repeated


def dump_keys(client):
    """Return each key's name and value, concatenated as bytes."""
    readers = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"stream": client.xrange,
        b"zset": lambda key: client.zrange(key, 0, -1),
    }

    def flatten_value(value):
        if isinstance(value, bytes):
            return value
        return b"|".join(map(flatten_value, value.items() if isinstance(value, dict) else value))

    return {key.decode(): key + flatten_value(readers[client.type(key)](key)) for key in client.scan_iter()}


def test_only_tombstones_of_an_erased_user_remain_after_a_build(engine, client):
    digest = hash_user_id(USER)
    plaintexts, hashes = [USER.encode(), b"diary", b"beekeeping"], [digest[:8], digest.hex().encode()]

    def find_keys_containing(patterns):
        return {key for key, content in dump_keys(client).items() if any(pattern in content for pattern in patterns)}

    assert all(find_keys_containing([pattern]) for pattern in plaintexts + hashes)
    engine.forget_user(USER)
    engine.unblock("u2", USER)  # another user's block keeps the id until it is lifted
    engine.build()
    assert find_keys_containing(plaintexts) == set()
    tombstone_keys = {key for key in find_keys_containing(hashes) if key.endswith(digest.hex())}
    assert tombstone_keys
    for key in tombstone_keys:
        assert set(client.hkeys(key)) <= {b"v", b"s", b"z"}  # version, log position and erasure time
    # Also expected: the user set, the catalogue's copy of the erasure time, the audience record reset to public
    # (stored and logged), and the previous build, which expires.
    other_keys = [key for key in find_keys_containing(hashes) - tombstone_keys if not 0 < client.ttl(key) <= 60]
    assert sorted(key.split(":")[3] for key in other_keys) == ["changes", "forgotten", "items", "people"]


def test_erased_user_has_no_effect_on_feeds_after_a_build(make_engine):
    baseline, modified = make_engine(namespace="plain"), make_engine(namespace="busy")
    populate_engine(baseline)
    populate_engine(modified)
    modified.record(make_like_events(USER, *make_ids(range(0, 20, 2))))
    modified.build()
    modified.forget_user(USER)
    baseline.build()
    modified.build()
    assert get_exact_feeds(modified) == get_approximate_feeds(baseline)


def test_erased_users_earlier_writes_are_dropped_and_later_ones_are_stored(engine, clock):
    future_event = Event(USER, "p7", "like", NOW + DAY)  # from a device whose clock is wrong
    engine.record([future_event])
    engine.forget_user(USER)
    clock.now += MINUTE
    engine.record([*make_like_events(USER, "p1"), Event(USER, "p3", "impression", NOW), future_event])
    engine.add_items([Item("hers", USER, title="Dear diary")])
    assert engine.export_user(USER) == engine.export_user("stranger") | {"user": USER}
    assert not engine.is_known(USER)
    engine.record([Event(USER, "p5", "like")])
    assert [event["item"] for event in engine.export_user(USER)["events"]] == ["p5"]
