"""The migration step that recomputes the labels of format 1's item records."""

from itertools import batched

from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.item_records import ItemRecord, get_key, is_added
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps

_BATCH_SIZE = 4096


def repack_item_records(keys: Keyspace) -> Steps[None]:
    """Rewrite each record whose tags are not case-folded in its labels, or whose numeric attributes lack numbers."""
    store = CatalogueStore(keys)
    records, _ = yield from store.load_records()
    for batch in batched(records, _BATCH_SIZE):
        outdated_keys = [get_key(record) for record in batch if _repack_record(record) != record]
        yield from store.update_records(outdated_keys, lambda _, old: _repack_record(old))


def _repack_record(packed: bytes) -> bytes:
    if not is_added(packed):
        return packed
    record = ItemRecord.unpack(packed)
    return record.pack() if record.tags or record.attributes else packed
