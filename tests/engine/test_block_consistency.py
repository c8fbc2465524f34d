"""Blocks outlast the erasure of the blocked user, and both sides of a block or follow agree after races and crashes."""

import math
import random
from itertools import count

import pytest

from feedloom import Item
from feedloom.operations import export, restore
from feedloom.storage.documents import CHUNK_BYTES, USER_DOCUMENT
from feedloom.storage.keys import Keyspace, hash_user_id
from feedloom.storage.users import BLOCKED_BY_FIELD, ID_FIELD, get_followers_key
from tests.helpers import DAY
from tests.interleaving import PausedCall, run_interleaved

KEYS = Keyspace("test")


def add_posts(engine, *users):
    engine.add_items(Item(f"by-{user}", user) for user in users)


def get_block_state(engine, user, author):
    """Whether `user` is kept from `author`'s post, and the reverse."""
    return tuple(engine.why(a, f"by-{b}").rule == "blocked" for a, b in ((user, author), (author, user)))


def get_stored_name(client, user, namespace="test"):
    return client.hget(Keyspace(namespace).get_user_key(hash_user_id(user), USER_DOCUMENT), ID_FIELD)


def test_block_of_a_forgotten_author_holds_until_unblock(make_engine, clock, client):
    engine = make_engine({"retention": {"events": "1d"}})
    for user in ("bob", "cy"):
        engine.block(user, "mallory")
    engine.block("mallory", "bob", "di")
    engine.forget_user("mallory")
    clock.now += 2 * DAY
    engine.build()
    add_posts(engine, "bob", "di", "mallory")
    assert get_block_state(engine, "bob", "mallory") == (True, True)
    assert get_block_state(engine, "mallory", "di") == (False, False)
    assert (engine.export_user("bob")["blocks"], engine.export_user("mallory")["blocks"]) == (["mallory"], [])

    engine.unblock("bob", "mallory")
    assert get_block_state(engine, "bob", "mallory") == (False, False)
    assert engine.export_user("cy")["blocks"] == ["mallory"]
    engine.forget_user("cy")
    assert get_stored_name(client, "mallory") is None


@pytest.mark.parametrize("activity", [None, "follower", "interests"])
def test_last_unblock_deletes_the_id_unless_later_activity_needs_it(make_engine, client, activity):
    engine = make_engine()
    engine.block("bob", "mallory")
    engine.forget_user("mallory")
    if activity == "follower":
        engine.follow("cy", "mallory")
    elif activity == "interests":
        engine.set_interests("mallory", ["chess"])
    engine.unblock("bob", "mallory")
    assert get_stored_name(client, "mallory") == (activity and b"mallory")


@pytest.mark.parametrize("forgotten_in", ["source", "target"])
def test_block_of_a_forgotten_author_is_restored(make_engine, clock, client, tmp_path, forgotten_in):
    engines = {"source": make_engine(), "target": make_engine(namespace="target")}
    engines["source"].block("bob", "mallory")
    engines["source"].block("mallory", "cy")
    engines[forgotten_in].forget_user("mallory")
    export(engines["source"], tmp_path)
    restore(target := engines["target"], tmp_path)
    clock.now += 5
    add_posts(target, "bob", "cy", "mallory")
    assert get_block_state(target, "bob", "mallory") == (True, True)
    assert get_block_state(target, "mallory", "cy") == (False, False)
    assert target.export_user("bob")["blocks"] == ["mallory"]
    target.unblock("bob", "mallory")
    assert get_stored_name(client, "mallory", "target") is None


def test_racing_block_and_unblock_leave_both_sides_equal(make_engine):
    engine, generator, states = make_engine(), random.Random(0), set()
    add_posts(engine, "ann", "bob")
    for _ in range(150):
        methods = [engine.service.unblock] + [engine.service.block] * generator.randint(1, 2)
        run_interleaved(engine, generator, *(method("ann", "bob") for method in methods))
        states.add(get_block_state(engine, "ann", "bob"))
    assert states == {(True, True), (False, False)}


def test_racing_follow_and_unfollow_leave_the_followers_set_exact(make_engine, client):
    engine, generator, states = make_engine(), random.Random(0), set()
    for _ in range(150):
        run_interleaved(engine, generator, engine.service.follow("ann", "bob"), engine.service.unfollow("ann", "bob"))
        is_member = client.sismember(get_followers_key(KEYS, hash_user_id("bob")), hash_user_id("ann"))
        states.add((engine.export_user("ann")["follows"] == ["bob"], bool(is_member)))
    assert states == {(True, True), (False, False)}


def test_block_racing_the_erasure_of_its_author_holds(make_engine, clock):
    engine, generator = make_engine(), random.Random(0)
    for n in range(20):
        user, author = f"user{n}", f"author{n}"
        run_interleaved(engine, generator, engine.service.forget_user(author), engine.service.block(user, author))
        clock.now += 1
        add_posts(engine, user, author)
        assert get_block_state(engine, user, author) == (True, True)
        assert engine.export_user(user)["blocks"] == [author]


@pytest.mark.parametrize("method", ["block", "unblock"])
@pytest.mark.parametrize("recovery", ["retry", "build"])
def test_interrupted_call_is_repaired(make_engine, method, recovery):
    engine, users = make_engine(), []
    engine.service.runtime.keys.format_check_time = math.inf  # so that every call sends the same round trips
    for batch_count in count():
        users.append(user := f"user{batch_count}")
        if method == "unblock":
            engine.block(user, "bob")
        if PausedCall(engine, getattr(engine.service, method)(user, "bob")).run_trips(batch_count):
            break
    add_posts(engine, "bob", *users)
    assert (False, True) in [get_block_state(engine, user, "bob") for user in users]
    if recovery == "build":
        engine.build()
    else:
        for user in users:
            getattr(engine, method)(user, "bob")
    expected = {(True, True), (False, False)} if recovery == "build" else {(method == "block",) * 2}
    assert {get_block_state(engine, user, "bob") for user in users} == expected


def test_build_restores_a_missing_index_entry(make_engine, client):
    engine = make_engine()
    add_posts(engine, "ann", "bob")
    engine.block("ann", "bob")
    client.hdel(KEYS.get_user_key(hash_user_id("bob"), USER_DOCUMENT), BLOCKED_BY_FIELD)
    engine.build()
    assert get_block_state(engine, "ann", "bob") == (True, True)


def test_follows_on_several_pages_are_all_indexed(make_engine, client):
    authors = [f"author{n}" for n in range(CHUNK_BYTES // 16 + 50)]
    make_engine().follow("ann", *authors)
    assert len(set(client.scan_iter("*:followers:*", count=10_000))) == len(authors)
