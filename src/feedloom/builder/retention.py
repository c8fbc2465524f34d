"""Deletes old events and items during a build, as `[retention]` specifies."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from feedloom.builder.settings import BuildContext
from feedloom.config.schema import RetentionSettings
from feedloom.index.catalogue_arrays import MAX_REPOST_DEPTH
from feedloom.index.view import ReplicaView
from feedloom.kernels.types import Keys
from feedloom.storage import item_records
from feedloom.storage.baskets import BasketStore, unpack_basket
from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, scan_documents, update_documents
from feedloom.storage.events import delete_expired_events
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.item_records import ADDED, ERASED, REFERENCED, REMOVED, ItemRecord
from feedloom.storage.steps import Steps
from feedloom.storage.users import ID_FIELD, delete_users

_UPDATE_BATCH_SIZE = 4096


class _Expiry(NamedTuple):
    record: bytes
    tombstone: bytes


def expire_events(writer: GenerationWriter, partition: int, retention: RetentionSettings, now: float) -> Steps[None]:
    """Delete expired events, and users who then have only an id, so that one-time visitors do not accumulate."""
    retention_seconds = retention.events
    if retention_seconds is None:
        return
    cutoff_ms = math.floor((now - retention_seconds) * 1000)

    def expire_document(document: VersionedHash) -> None:
        delete_expired_events(document, cutoff_ms)

    def expire_batch(documents: list[VersionedHash]) -> Steps[None]:
        for document in documents:
            expire_document(document)
        empty_documents = [document for document in documents if set(document.list_fields()) <= {ID_FIELD}]
        yield from delete_users(writer.keys, empty_documents)
        changed_users = [document.user_digest for document in documents if document.is_changed]
        yield from update_documents(writer.keys, changed_users, USER_DOCUMENT, expire_document)
        yield from writer.renew_lease()

    yield from scan_documents(writer.keys, partition, expire_batch)


def can_expire_items(retention: RetentionSettings) -> bool:
    return (retention.items, retention.events, retention.removals) != (None, None, None)


def expire_items(
    context: BuildContext,
    writer: GenerationWriter,
    event_item_keys: Keys,
    now: float,
    read_view: Callable[[], Steps[ReplicaView]],
) -> Steps[None]:
    """Replace expired item records with tombstones. `event_item_keys` are the items of the remaining events."""
    retention = context.config.retention
    if not can_expire_items(retention):
        return
    referenced_keys = [event_item_keys]

    def add_basket_items(baskets: dict[bytes, bytes]) -> Steps[None]:
        item_keys = np.fromiter(chain.from_iterable(map(unpack_basket, baskets.values())), np.int64)
        referenced_keys.append(np.unique(item_keys))
        yield from writer.renew_lease()

    yield from BasketStore(context.keys).scan_records(add_basket_items)
    view = yield from read_view()
    records = [record for record in view.catalogue.records if record and item_records.get_flags(record)]
    expiries = yield from writer.compute(_build_tombstones, records, np.concatenate(referenced_keys), retention, now)
    for batch in batched(expiries, _UPDATE_BATCH_SIZE):
        keys = [item_records.get_key(expiry.record) for expiry in batch]
        yield from context.items.update_records(keys, partial(_replace_if_unchanged, batch), trim_log=True)
        yield from writer.renew_lease()


def _replace_if_unchanged(batch: Sequence[_Expiry], index: int, current: bytes) -> bytes:
    return batch[index].tombstone if current == batch[index].record else current


def _build_tombstones(
    records: list[bytes], referenced_keys: Keys, retention: RetentionSettings, now: float
) -> list[_Expiry]:
    """Return the expired `records`. A tombstone keeps the removed flag, and the id while other data references it.

    A record with only the removed flag is a *removal marker*. Its `created` is the time of the first build that made or
    found it, and it expires too. Adding its id again makes a removed item, so a takedown outlasts any repeated import.
    """
    item_cutoff = now - (retention.items or math.inf)
    event_cutoff = now - (retention.events or math.inf)
    removal_cutoff = now - (retention.removals or retention.items or math.inf)
    headers, _ = item_records.unpack_columns(records)
    keys = headers["key"]
    created = headers["created"]
    is_added = headers["state"] & ADDED != 0
    is_referenced = np.isin(keys, referenced_keys)
    is_expired = np.where(is_added, created < item_cutoff, (created < max(item_cutoff, event_cutoff)) & ~is_referenced)
    is_marker = headers["state"] == REMOVED
    is_expired[is_marker] = (created < removal_cutoff)[is_marker]
    is_retained = ~is_expired
    for _ in range(MAX_REPOST_DEPTH):  # retain originals, whose audience and expiry also hide their reposts
        is_retained = is_expired & np.isin(keys, headers["original"][is_retained])
        if not is_retained.any():
            break
        is_expired &= ~is_retained
    flags = headers["state"] & REMOVED | REFERENCED * is_referenced
    flags[is_marker & is_expired & ~is_referenced] = 0
    if removal_cutoff > -math.inf:
        is_expired |= is_marker & np.isnan(created) & ~is_referenced
    # Without any ADDED record, items that only events reference would be served.
    if is_added.any() and is_expired[is_added].all():
        flags[is_added.argmax()] |= ADDED | ERASED

    def make_tombstone(index: int) -> bytes:
        created_time = float(created[index]) if flags[index] & REFERENCED else None
        if flags[index] == REMOVED:
            created_time = now
        return ItemRecord(item_records.get_id(records[index]), int(flags[index]), created=created_time).pack()

    return [_Expiry(record=records[i], tombstone=make_tombstone(i)) for i in np.flatnonzero(is_expired).tolist()]
