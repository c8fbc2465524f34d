"""Data that an earlier version stored stays readable. Each dump holds a database's keys and its query results.

`python -m tests.storage.test_format` writes the dump of the current format. Never rewrite that of a released one.
"""

import json
import lzma
from dataclasses import asdict
from pathlib import Path

import pytest

from feedloom import Engine, Event, Matrix, Predictor
from feedloom.storage.keys import FORMAT
from tests import sample_dataset
from tests.helpers import NOW, get_source_scores, make_like_events
from tests.servers import start_redis_server

DUMP_DIRECTORY = Path(__file__).parent
NOMINATORS = {"trending": {"half_life": "6h"}, "item_similarity": {}, "similar_author": {}, "bought_together": {}}
CONFIG = {
    "surfaces": {
        **{name: {"exposure": "off", "nominators": {name: options}} for name, options in NOMINATORS.items()},
        "held": {"exposure": "impressed", "nominators": {"fresh": {}, "cache": {}}},
    }
}


def open_engine_and_predictor(client):
    engine = Engine(client, config=CONFIG, clock=lambda: NOW)
    return engine, Predictor(client, "courses", matrices={"users": Matrix()}, limit=5)


def write_sample_data(engine, predictor):
    engine.record(Event("u0", "p50", "view", NOW - index) for index in range(2100))  # more than one chunk
    sample_dataset.apply_writes(engine, sample_dataset.generate_writes(events=200))
    engine.record(make_like_events("u1", "p40", "p41"))  # these are only in an outbox
    engine.feed("u2", "held", limit=3, request_id="first")
    predictor.add_pairs("users", [(index % 7, index * index % 23) for index in range(60)], process=True)


def collect_results(engine, predictor):
    """Return the query results that depend only on the stored data, not on the ranker. The keys are in the dumps."""
    results = {f"user {user}": user_data for user, user_data in sample_dataset.read_user_data(engine).items()}
    results["items"] = {
        item.id: asdict(item) for item in engine.get_items(sample_dataset.ITEMS + sample_dataset.EXTRA_ITEM_IDS) if item
    }
    counts = get_source_scores(engine.feed(None, "trending", limit=200), "trending")
    results["counts"] = {name: round(score, 3) for name, score in counts.items()}
    for name in ("item_similarity", "bought_together"):
        results[name] = sorted(engine.feed(None, name, items=["p100"], limit=200).ids)
    results["similar_author"] = sorted(engine.feed("u3", "similar_author", limit=200).ids)
    page = engine.feed("u2", "held", limit=3, request_id="first")
    results["receipt"] = page.repeated and page.ids
    next_page = engine.feed("u2", "held", limit=200, peek=True)
    results["not held"] = sorted(next_page.ids)
    results["losers"] = sorted(get_source_scores(next_page, "cache"))
    results["predictor"] = [predictor.similarities_for(1), predictor.items_for("users", 0), predictor.sets_for(1)]
    return json.loads(json.dumps(results), object_hook=drop_unset_new_fields)


def drop_unset_new_fields(fields):
    """Omit the item and user fields that are newer than the dumps' answers, if they are None, false or empty."""
    if fields.get("suspended") is False:
        del fields["suspended"]
    if "mutes" in fields and not fields["attributes"] and not any(fields["mutes"].values()):
        del fields["mutes"], fields["attributes"]
    fields = {name: value for name, value in fields.items() if value != [] or name not in ("served", "impressions")}
    return {name: value for name, value in fields.items() if value is not None or name not in ("text", "embedding")}


def generate_commands(client):
    """Yield commands that recreate the database. Unlike an RDB file, they load on every server."""
    for key in sorted(client.keys()):
        match client.type(key):
            case b"string":
                yield "SET", key, client.get(key)
            case b"hash":
                yield "HSET", key, *(value for pair in sorted(client.hgetall(key).items()) for value in pair)
            case b"set":
                yield "SADD", key, *sorted(client.smembers(key))
            case b"zset":
                pairs = client.zrange(key, 0, -1, withscores=True)
                yield from (("ZADD", key, b"%d" % score, member) for member, score in pairs)
            case b"stream":
                yield from (("XADD", key, name, *fields.popitem()) for name, fields in client.xrange(key))
            case other:
                raise NotImplementedError(other)


def read_dump(format_number):
    return json.loads(lzma.decompress((DUMP_DIRECTORY / f"format{format_number}.json.xz").read_bytes()))


def load_dump(client, format_number):
    dump = read_dump(format_number)
    for command_name, *arguments in dump["commands"]:
        client.execute_command(command_name, *[argument.encode("latin-1") for argument in arguments])
    if format_number == 1:  # it counted every repeat; format 2's dump holds the same events
        dump["answers"]["counts"] = read_dump(2)["answers"]["counts"]
    return dump


@pytest.mark.parametrize("format_number", range(1, FORMAT + 1))
def test_stored_data_is_readable_and_writable(client, format_number):
    dump = load_dump(client, format_number)
    engine, predictor = open_engine_and_predictor(client)
    assert all(dump["answers"].values())
    assert collect_results(engine, predictor) == dump["answers"]

    engine.record([Event("u0", "p50", "view", NOW), *make_like_events("u1", "p40")])  # both are stored already
    engine.build()
    predictor.process()
    rebuilt_results = collect_results(engine, predictor)
    for name in ("user u0", "user u1", "counts", "predictor"):
        assert rebuilt_results[name] == dump["answers"][name]


if __name__ == "__main__":
    with start_redis_server() as server:
        write_sample_data(*open_engine_and_predictor(server.client))
        # Latin-1 encodes arbitrary bytes as JSON text.
        commands = [
            [command_name, *(argument.decode("latin-1") for argument in arguments)]
            for command_name, *arguments in generate_commands(server.client)
        ]
        text = json.dumps({"commands": commands, "answers": collect_results(*open_engine_and_predictor(server.client))})
    (DUMP_DIRECTORY / f"format{FORMAT}.json.xz").write_bytes(lzma.compress(text.encode()))
