"""Valid and invalid messages for the streaming tests, and assertions on the results of consuming them."""

import json
import random
import time

from feedloom import Engine, Event

CONFIG = {"surfaces": {"top": {"exposure": "off", "nominators": {"trending": {"half_life": "6h", "limit": 500}}}}}
INVALID_MESSAGES = {  # message value: a substring of its expected reason
    b"{not json": "not JSON",
    b"": "not JSON",
    None: "not JSON",
    b'{"user": "\xff", "item": "a"}': "not JSON",
    b"[" * 5000: "not JSON",
    b'"' + b"x" * 900_000: "not JSON",
    b'[{"user": "u", "item": "a"}]': "not a JSON object",
    b'{"user": "u"}': "item is",
    b'{"user": "u", "item": "a", "timestamp": 5}': "is not a field",
    b'{"user": "", "item": "a"}': "user is empty",
    b'{"user": "\\ud800", "item": "a"}': "",
    b'{"user": ["u"], "item": "a"}': "user must be a string or an integer",
    b'{"user": "u", "item": 1.5}': "item must be a string or an integer",
    b'{"user": "u", "item": "a", "type": "lik"}': "did you mean 'like'?",
    b'{"user": "u", "item": "a", "type": {}}': "type ",
    b'{"user": "u", "item": "a", "time": 1800000000000}': "looks like milliseconds",
    b'{"user": "u", "item": "a", "time": NaN}': "",
    b'{"user": "u", "item": "a", "time": 1e999}': "",
    b'{"user": "u", "item": "a", "time": true}': "time must be Unix seconds",
    b'{"user": "u", "item": "a", "time": "yesterday"}': "time should be Unix seconds",
    b'{"user": "u", "item": "a", "time": "2026-01-01T10:00:00"}': "no time zone",
}


def make_events(event_count, user_count=50, item_count=200, seed=0):
    """Return random events from the last day, unsorted."""
    rng = random.Random(seed)
    now = time.time()
    types = ["view", "view", "like", "impression", "impression"]
    return [
        {
            "user": f"u{rng.randrange(user_count)}",
            "item": f"p{rng.randrange(item_count)}",
            "type": rng.choice(types),
            "time": round(now - 60 - 86400 * rng.random(), 3),
        }
        for _ in range(event_count)
    ]


def assert_recorded_once(url, events):
    """Assert that the default namespace has the events, exposures and counts that one `record(events)` produces."""
    now = time.time()
    impressions = {event["user"]: [] for event in events}
    for event in events:
        if event["type"] == "impression":
            impressions[event["user"]].append(event["item"])

    def get_state(engine):
        assert all(all(engine.seen(user, items)) for user, items in impressions.items())
        counts = {
            entry.id: round(entry.sources["trending"], 4) for entry in engine.feed(None, "top", limit=200).entries
        }
        assert counts
        return {user: engine.export_user(user)["events"] for user in impressions}, counts

    options = {"config": CONFIG, "clock": lambda: now}
    with Engine(url, **options) as streamed, Engine(url, namespace="clean", **options) as clean:
        clean.record(Event(**event) for event in events)
        assert get_state(streamed) == get_state(clean)


def assert_dead_letters(kafka, topic):
    """Assert that the dead-letter topic has each of INVALID_MESSAGES, with its reason, source and headers."""
    sources = {f"{topic}/{message.partition()}/{message.offset()}": message for message in kafka.read_messages(topic)}
    received_values = set()
    for dead_letter in kafka.read_messages(f"{topic}.dead"):
        headers = {name: value.decode() for name, value in dead_letter.headers()}
        source = sources[headers["feedloom.source"]]
        assert {(name, value.decode()) for name, value in source.headers() or ()} <= headers.items()
        assert (dead_letter.value() or b"") == (source.value() or b"")[: 1 << 16]
        assert (dead_letter.key(), dead_letter.timestamp()) == (source.key(), source.timestamp())
        assert headers["feedloom.reason"] and INVALID_MESSAGES[source.value()] in headers["feedloom.reason"], (
            source.value()
        )
        received_values.add(source.value())
    assert received_values == set(INVALID_MESSAGES)


def mix_with_invalid_messages(events):
    """Return the JSON-encoded `events`, interleaved with INVALID_MESSAGES."""
    messages = [json.dumps(event).encode() for event in events]
    for i, message in enumerate(INVALID_MESSAGES):
        messages.insert(i * 7, message)
    return messages
