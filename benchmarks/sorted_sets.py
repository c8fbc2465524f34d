"""The baseline: the benchmark's feed on pipelined sorted sets, with item fields in hashes and a fixed Bloom filter."""

import heapq
import math
from collections import Counter, defaultdict

import geohash
import mmh3
import numpy as np
import redis
import scipy.sparse
import similaripy

FILTER_BITS = 32_768
HASH_COUNT = 7


def get_bit_positions(item):
    """Return the Bloom filter bits of `item`, by double hashing."""
    low, high = mmh3.hash64(item)
    return [(low + probe * high) % FILTER_BITS for probe in range(HASH_COUNT)]


class SortedSetBaseline:
    """Implements the engine calls that the feed benchmark times, with the same names."""

    def __init__(self, url, now):
        self.client = redis.Redis.from_url(url)
        self.now = now
        self.authors = {}

    def run_pipelined(self, commands):
        """Run (method name, *arguments) tuples in pipelines of 1,000, and return their replies."""
        pipeline = self.client.pipeline(transaction=False)
        replies = []
        for index, (name, *arguments) in enumerate(commands, 1):
            getattr(pipeline, name)(*arguments)
            if index % 1000 == 0:
                replies += pipeline.execute()
        return replies + pipeline.execute()

    def add_items(self, items):
        """Store each item's fields, and index it by author, geohash cell and creation time."""

        def iter_commands():
            for item in items:
                self.authors[item.id] = item.author
                created = item.created or self.now
                yield "hset", item.id, None, None, {"author": item.author, "created": created, "quality": item.quality}
                for name in (f"author:{item.author}", f"cell:{geohash.encode(item.lat, item.lon, 6)}", "all"):
                    yield "zadd", name, {item.id: created}

        self.run_pipelined(iter_commands())

    def record(self, events):
        """Update the user's history and author affinity, and the item's decayed popularity, for each event."""

        def iter_commands():
            for event in events:
                timestamp = event.time or self.now
                yield "zadd", f"history:{event.user}", {event.item: timestamp}
                yield "zincrby", f"affinity:{event.user}", 1, self.authors[event.item]
                yield "zincrby", "popularity", math.exp2((timestamp - self.now) / (6 * 3600)), event.item

        self.run_pipelined(iter_commands())

    def load_active_users(self, dataset):
        """Store item and author neighbours, and the active users' follows and exposures."""
        users, items, _ = dataset.likes
        for kind, entities in (("item", items), ("author", dataset.authors[items])):
            pairs = scipy.sparse.csr_array((np.ones(len(users), np.float32), (entities, users)))
            similarities = similaripy.jaccard(pairs, k=51, binary=True, verbose=False).tolil()
            self.run_pipelined(
                (
                    "zadd",
                    f"similar:{kind}-{index}",
                    {
                        f"{kind}-{neighbour}": float(score)
                        for neighbour, score in zip(*row, strict=True)
                        if neighbour != index
                    },
                )
                for index, row in enumerate(zip(similarities.rows, similarities.data, strict=True))
                if len(row[0]) > 1
            )
        self.run_pipelined(("sadd", f"follows:{user}", *authors) for user, authors in dataset.follows.items())
        self.run_pipelined(self._make_exposure_command(user, item_ids) for user, item_ids in dataset.exposures.items())

    def feed(self, user, location):
        """Return the ids of the next 20 items, at most two per author, and record them as served."""
        history, follows, top_authors, previously_unserved, bloom_filter = self.run_pipelined(
            [
                ("zrevrange", f"history:{user}", 0, -1),
                ("smembers", f"follows:{user}"),
                ("zrevrange", f"affinity:{user}", 0, 19),
                ("zrange", f"unserved:{user}", 0, -1),
                ("get", f"seen:{user}"),
            ]
        )
        similar_authors = self.run_pipelined(("zrevrange", b"similar:" + author, 0, 4) for author in top_authors[:10])
        reads = [("zrevrange", b"similar:" + item, 0, 49, True) for item in history[:20]]
        reads += [("zrevrange", b"author:" + author, 0, 4) for author in follows.union(top_authors, *similar_authors)]
        reads += [("zrevrange", f"cell:{cell}", 0, 19) for cell in geohash.expand(geohash.encode(*location, 6))]
        candidate_lists = self.run_pipelined([*reads, ("zrevrange", "popularity", 0, 99), ("zrevrange", "all", 0, 99)])

        scores = defaultdict(float)
        seed_count = len(history[:20])
        for neighbours in candidate_lists[:seed_count]:
            for item, similarity in neighbours:
                scores[item] += similarity
        for items in (*candidate_lists[seed_count:], previously_unserved):
            for rank, item in enumerate(items, 10):
                scores[item] += 1 / rank
        for item in history:
            scores.pop(item, None)
        bloom_filter = (bloom_filter or b"").ljust(FILTER_BITS // 8, b"\0")
        unseen = []
        for item in sorted(scores, key=scores.__getitem__, reverse=True):
            if len(unseen) == 500:
                break
            if any(not bloom_filter[bit // 8] << bit % 8 & 128 for bit in get_bit_positions(item)):
                unseen.append(item)

        fields = self.run_pipelined(("hmget", item, "author", "created", "quality") for item in unseen)
        scored = [
            (scores[item] + float(quality) / (1 + (self.now - float(created)) / 86400), item, author)
            for item, (author, created, quality) in zip(unseen, fields, strict=True)
        ]
        page = []
        unserved = {}
        author_counts = Counter()
        for _, item, author in heapq.nlargest(50, scored):
            author_counts[author] += 1
            if len(page) < 20 and author_counts[author] <= 2:
                page.append(item)
            else:
                unserved[item] = self.now
        self.run_pipelined(
            [
                self._make_exposure_command(user, page),
                ("zadd", f"unserved:{user}", unserved, True),
                ("zrem", f"unserved:{user}", *page),
            ]
        )
        return page

    def _make_exposure_command(self, user, items):
        """Return the BITFIELD command that adds `items` to the user's Bloom filter."""
        operations = [
            argument for item in items for bit in get_bit_positions(item) for argument in ("SET", "u1", bit, 1)
        ]
        return "execute_command", "BITFIELD", f"seen:{user}", *operations
