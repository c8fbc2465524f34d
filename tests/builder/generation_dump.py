"""A dataset with every kind of input to a build, and the contents of a generation in comparable form."""

import json

import numpy as np

from feedloom import Event, Item
from feedloom.builder import event_scan, similarity_shards
from feedloom.builder.blend_artifact import BLENDS
from feedloom.storage.array_encoding import decode_arrays
from feedloom.storage.generations import SHARDS, GenerationReader
from tests.helpers import DAY, NOW

CONFIG = {
    "events": {"rating": {"weights_by_value": [[1, -3], [3, 0], [5, 3]]}},
    "similarity": {
        "items": {
            "users": {"max_set_size": 30},
            "tags": {"weight": 0.02, "max_set_size": 20},
            "author": {"weight": 0.01, "measure": "union"},
        }
    },
}
ITEM_COUNT = 300
USER_COUNT = 200


def write_dataset(engine, event_count=6000):
    """Write votes, values, future events, authors' own events, unlisted items, a suspension and served pages."""
    rng = np.random.default_rng(0)
    engine.add_items(
        Item(
            f"p{n}", f"u{n % 40}", NOW - 30 * DAY - n, 40 + n / 1000, -74.0, [f"t{n % 7}"], title=f"w{n % 11} w{n % 13}"
        )
        for n in range(ITEM_COUNT - 20)
    )
    users = (USER_COUNT * rng.random(event_count) ** 2).astype(int)
    items = (users % 5 * 60 + ITEM_COUNT * rng.random(event_count) ** 4).astype(int) % ITEM_COUNT
    types = rng.choice(["like", "like", "like", "view", "save", "dislike"], event_count)
    times = NOW - 3600 * rng.integers(-2, 480, event_count)
    engine.record(
        Event(f"u{user}", f"p{item}", str(kind), float(time))
        for user, item, kind, time in zip(users, items, types, times, strict=True)
    )
    engine.record(Event("u50", f"p{n}", "rating", NOW - 1000 * n, value=n % 5 + 1) for n in range(40))
    engine.suspend_user("u60")
    for user in range(40, 70):
        if item_ids := engine.feed(f"u{user}").ids:
            engine.record([Event(f"u{user}", item_ids[0], "like", NOW)])


def use_small_partitions(monkeypatch, segment_rows=100):
    monkeypatch.setattr(event_scan, "MAX_SEGMENT_ROWS", segment_rows)
    monkeypatch.setattr(similarity_shards, "MAX_BLOCK_PAIRS", 1000)
    monkeypatch.setattr(similarity_shards, "MAX_SHARD_ENTRIES", 3000)


def dump_generation(engine, client):
    """Return the published generation, without its name and without orders that have no meaning."""
    reader = GenerationReader(engine.service.runtime.keys)
    manifest = engine.executor.run(reader.read_manifest())
    assert not manifest.artifact_errors
    contents = {
        "manifest": (manifest.profile, manifest.neighbours, manifest.next_event_time, manifest.count_columns),
        "counts": sorted(engine.executor.run(reader.read_counts(manifest)).T.tolist()),
    }
    for name in manifest.array_chunks:
        arrays = decode_arrays(engine.executor.run(reader.read_array_chunks(manifest, name)))
        if name == BLENDS:
            contents[name] = [json.loads(array.tobytes())["coefficients"] for array in arrays.values()]
        elif "sums" in arrays:
            contents[name] = sorted(arrays["sums"].T.tolist())
        elif "interactions" in arrays:
            contents[name] = sorted(arrays["interactions"].tolist())
        else:
            contents[name] = {key: array.tobytes() for key, array in arrays.items()}
    for shard in range(SHARDS):
        for field, value in client.hgetall(reader.get_shard_key(manifest.name, shard)).items():
            if len(field) == 9:  # a key and a one-letter name
                contents.setdefault(field[8:], {})[field] = value
    return contents


def unpublish_generation(engine, client):
    """Make the next build train its blend from the start, as the first one did."""
    client.delete(engine.service.runtime.keys.generation_key)
