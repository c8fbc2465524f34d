"""Items that release 0.2.1 stored match tags in any case, and ranges."""

from feedloom import Engine, Item
from feedloom.storage import migration
from feedloom.storage.catalogue import SHARD_COUNT, CatalogueStore
from feedloom.storage.item_records import get_key
from feedloom.storage.keys import Keyspace

ITEM = Item("old", created=1e9, tags=("News", "NEWS"), attributes={"size": 7, "price": "9.99"})
FORMAT_1_RECORD = bytes.fromhex(
    "417ee3bb591a8d47000000000000000000000000000000000000000065cdcd41000000000000f87f000000000000f87f000000000000f87f"
    "000000000000f87fae0000000400020001000000000000006f6c64ff5b6e756c6c2c6e756c6c2c6e756c6c2c5b224e657773222c224e4557"
    "53225d2c7b2273697a65223a372c227072696365223a22392e3939227d5dab0c1d01cb04157eb9e1b57f10d5415d5e6121b77d4f175d612d"
    "7a34238d5916"
)


def test_format_1_record_is_repacked(client, clock, monkeypatch):
    monkeypatch.setattr(migration, "FORMAT_CHECK_SECONDS", 0)
    keys = Keyspace("feedloom")
    shard = CatalogueStore(keys).shards[get_key(FORMAT_1_RECORD) % SHARD_COUNT]
    client.hset(shard, FORMAT_1_RECORD[:8], FORMAT_1_RECORD)
    client.set(keys.format_key, 1)
    engine = Engine(client, clock=clock)
    assert engine.feed(None, tags=["news"], where={"size": {"gt": 6}, "price": {"lt": 10}}).ids == ["old"]
    assert engine.get_items(["old"]) == [ITEM]
