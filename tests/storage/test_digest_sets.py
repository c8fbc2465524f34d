"""Large sets of follows and blocks stay exact, and a change transfers a bounded number of bytes."""

import random

import pytest

from feedloom import Engine, Item
from feedloom.storage import migration
from feedloom.storage.digest_sets import apply_set_operation, get_digests
from feedloom.storage.documents import CHUNK_BYTES, USER_DOCUMENT, VersionedHash, read_documents
from feedloom.storage.keys import Keyspace, hash_user_id
from feedloom.storage.users import BLOCKED_BY_FIELD, BLOCKS_FIELD, FOLLOWS_FIELD, update_blocks
from tests.traffic import measure_traffic

KEYS = Keyspace("test")
ANN = hash_user_id("ann")
LEAF_CAPACITY = CHUNK_BYTES // 16


def read_document(engine, user_digest=ANN):
    return engine.executor.run(read_documents(KEYS, [user_digest], USER_DOCUMENT))[0]


def test_set_matches_a_python_set(make_engine):
    engine, generator, expected = make_engine(), random.Random(0), set()

    def apply(operation, digests):
        return engine.executor.run(apply_set_operation(KEYS, FOLLOWS_FIELD, operation, {ANN: set(digests)}, {}))[ANN]

    # Most share a prefix, so that the trie is several levels deep.
    universe = [(b"\0" * (n % 8 > 0) + generator.randbytes(16))[:16] for n in range(3200)]
    for operation, count in [("add", 900), ("remove", 300), ("add", 3000), ("add", 1), ("remove", 900), ("add", 99)]:
        digests = generator.sample(universe, count)
        apply(operation, digests)
        expected = expected.union(digests) if operation == "add" else expected.difference(digests)
        assert get_digests(read_document(engine), FOLLOWS_FIELD) == sorted(expected)
        assert apply("find", universe[:100]) == expected.intersection(universe[:100])
    assert read_document(engine).fields[b"f.0.0"] == b"*"
    apply("remove", universe)
    assert read_document(engine).list_fields() == []


@pytest.mark.parametrize("method", ["follow", "unfollow", "block", "unblock"])
def test_traffic_of_a_change_is_independent_of_the_sizes_of_the_sets(server, method):
    engine = Engine(server.client, namespace="test")
    others = [f"user{n}" for n in range(2 * LEAF_CAPACITY)]
    engine.follow("ann", *others)
    engine.executor.run(update_blocks(KEYS, [(user, "bob") for user in others], True))
    small = measure_traffic(engine, getattr(engine.service, method)("cyd", "dan"))
    large = measure_traffic(engine, getattr(engine.service, method)("ann", "bob"))
    assert large.byte_count < 2 * small.byte_count


def test_large_sets_apply_to_feeds_suggestions_and_erasure(server, clock):
    config = {"surfaces": {"home": {"nominators": {"fresh": {}}, "exposure": "off"}}}
    engine = Engine(server.client, config=config, namespace="test", clock=clock)
    users = [f"user{n}" for n in range(LEAF_CAPACITY + 1)]
    engine.add_items(Item(f"by-{user}", user) for user in users)
    engine.follow("ann", *users)
    engine.follow("fan", "ann")
    assert engine.suggest_authors("fan", limit=1)[0].reason == "Followed by people you follow"
    engine.executor.run(update_blocks(KEYS, [(user, "ann") for user in users[1:]], True))
    engine.block("bob", *users[1:])
    assert engine.feed("ann").ids == engine.feed("bob").ids == ["by-user0"]
    engine.forget_user("ann")
    engine.forget_user("bob")
    assert (engine.feed("ann").ids, len(engine.feed("bob").ids)) == (["by-user0"], 20)
    assert engine.export_user("ann")["follows"] == []


def test_chunked_sets_of_format_1_are_converted(server, monkeypatch):
    monkeypatch.setattr(migration, "FORMAT_CHECK_SECONDS", 0)
    engine = Engine(server.client, namespace="test")
    engine.set_interests("ann", ["jazz"])
    digests = sorted(hash_user_id(f"user{n}") for n in range(2 * LEAF_CAPACITY + 5))
    fields = FOLLOWS_FIELD, BLOCKS_FIELD, BLOCKED_BY_FIELD
    old_document = VersionedHash("", ANN, USER_DOCUMENT, {})
    for field in fields:
        old_document.put(field, b"".join(digests))
    server.client.hset(KEYS.get_user_key(ANN, USER_DOCUMENT), mapping=old_document.fields)
    server.client.set(KEYS.format_key, 1)
    engine.feed(None)
    document = read_document(engine)
    assert [get_digests(document, field) for field in fields] == [digests] * 3
    assert not any(b"/" in field for field in document.fields)
