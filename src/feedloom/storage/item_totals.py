"""Each item's served and impression counts from before the feedback retention period. They name no user."""

from collections.abc import Iterable, Mapping
from itertools import batched, chain
from typing import NamedTuple

from feedloom.storage.change_log import scan_hashes
from feedloom.storage.keys import PARTITION_COUNT, Keyspace
from feedloom.storage.steps import Script, Steps

_BATCH_SIZE = 512
_RAISE_TOTALS = Script("raise_totals")


class ItemTotals(NamedTuple):
    """The counts of an item's rows up to `latest_ms`. A row at or before that time is never counted again."""

    latest_ms: int = -1
    served_count: int = 0
    impression_count: int = 0


class ItemTotalStore:
    """Totals by item key, in one hash per partition."""

    def __init__(self, keys: Keyspace) -> None:
        self.shards = [prefix + "item-totals" for prefix in keys.partition_prefixes]

    def load_totals(self) -> Steps[dict[int, ItemTotals]]:
        totals: dict[int, ItemTotals] = {}

        def add_batch(fields: dict[bytes, bytes]) -> Steps[None]:
            totals.update({int(field): _parse_totals(text) for field, text in fields.items()})
            yield []

        yield from scan_hashes(self.shards, add_batch)
        return totals

    def read_totals(self, item_keys: Iterable[int]) -> Steps[dict[int, ItemTotals]]:
        """Return the totals of those `item_keys` that have any."""
        batches = self._group_by_shard(item_keys)
        replies = yield [("HMGET", shard, *batch) for shard, batch in batches]
        return {
            key: _parse_totals(text)
            for (_, batch), reply in zip(batches, replies, strict=True)
            for key, text in zip(batch, reply, strict=True)
            if text
        }

    def raise_totals(self, totals: Mapping[int, ItemTotals]) -> Steps[None]:
        """Store each of `totals` that is later than the stored one."""
        for batches in batched(self._group_by_shard(totals), PARTITION_COUNT):
            yield [
                _RAISE_TOTALS([shard], [*chain.from_iterable((key, b"%d %d %d" % totals[key]) for key in batch)])
                for shard, batch in batches
            ]

    def delete_totals(self, item_keys: Iterable[int]) -> Steps[None]:
        yield [("HDEL", shard, *batch) for shard, batch in self._group_by_shard(item_keys)]

    def _group_by_shard(self, item_keys: Iterable[int]) -> list[tuple[str, tuple[int, ...]]]:
        keys_by_shard: dict[str, list[int]] = {}
        for key in item_keys:
            keys_by_shard.setdefault(self.shards[key % PARTITION_COUNT], []).append(key)
        return [(shard, batch) for shard, keys in keys_by_shard.items() for batch in batched(keys, _BATCH_SIZE)]


def _parse_totals(text: bytes) -> ItemTotals:
    return ItemTotals(*map(int, text.split()))
