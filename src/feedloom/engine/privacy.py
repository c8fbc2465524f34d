"""Export and erasure of one user's data."""

import math
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from feedloom.engine.feedback import erase_feedback
from feedloom.engine.feedback_export import export_feedback
from feedloom.engine.runtime import Runtime
from feedloom.engine.suspension import sync_event_counts
from feedloom.index.catalogue_arrays import AUDIENCE_MASK
from feedloom.index.removed_items import find_authored_rows
from feedloom.storage import item_records
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.digest_sets import get_digests, get_root_field
from feedloom.storage.documents import (
    EXPOSURE_DOCUMENT,
    IDEMPOTENCY_DOCUMENT,
    SEGMENTED_FIELD,
    USER_DOCUMENT,
    VersionedHash,
    read_documents,
    update_documents,
)
from feedloom.storage.embedding_encoding import unpack_embedding
from feedloom.storage.event_values import (
    expand_values,
)
from feedloom.storage.events import (
    ERASED_AT_FIELD,
    EVENTS_FIELD,
    MAX_EVENTS_PER_COMMIT,
    VALUES_FIELD,
    erase_events,
    get_erasure_time,
    get_event_pairs,
    get_event_values,
    read_type_names,
)
from feedloom.storage.item_records import AUDIENCES, REMOVED, ItemRecord
from feedloom.storage.keys import hash_user_id, to_key
from feedloom.storage.migration import prepare_write
from feedloom.storage.mutes import get_mutes
from feedloom.storage.segments import (
    MAX_WORD,
    MIN_WORD,
    select_no_rows,
    select_ranges,
)
from feedloom.storage.stamps import TIME_SHIFT, TYPE_MASK, TYPE_SHIFT, UNDONE
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps, gather_steps
from feedloom.storage.suspension import DISCOUNT_BOUND_FIELD, is_suspended
from feedloom.storage.users import (
    BLOCKED_BY_FIELD,
    BLOCKS_FIELD,
    FOLLOWS_FIELD,
    ID_FIELD,
    get_interests,
    get_user_attributes,
    read_followers,
    read_user_ids,
    sync_reverse_index,
    update_relationships,
    write_reverse_index,
)


def export_user(runtime: Runtime, user: str) -> Steps[dict[str, Any]]:
    """Return the user's stored data as JSON-serializable values."""
    yield OFFLOAD_TO_THREAD
    keys = runtime.keys
    user_digest = hash_user_id(user)
    authored_keys = yield from _find_authored_keys(runtime, user)
    (user_document,), (exposure_document,), (audience,), type_names = yield from gather_steps(
        read_documents(keys, [user_digest], USER_DOCUMENT),
        read_documents(keys, [user_digest], EXPOSURE_DOCUMENT),
        CatalogueStore(keys, audiences=True).read_records([to_key(user_digest)]),
        read_type_names(keys),
    )
    pairs = get_event_pairs(user_document)
    is_live = pairs[:, 1] & UNDONE == 0
    values = expand_values(get_event_values(user_document), len(pairs))[is_live]
    pairs = pairs[is_live]
    event_records, items, follows, blocks = yield from gather_steps(
        runtime.items.read_records(pairs[:, 0].tolist()),
        runtime.items.read_records(authored_keys),
        read_user_ids(keys, get_digests(user_document, FOLLOWS_FIELD)),
        read_user_ids(keys, get_digests(user_document, BLOCKS_FIELD)),
    )
    flags = item_records.get_flags(audience) & AUDIENCE_MASK if audience else 0
    return {
        "user": user,
        "events": [
            {
                "item": item_records.get_id(record) if record else None,
                "type": type_names.get(packed_event >> TYPE_SHIFT & TYPE_MASK),
                "time": (packed_event >> TIME_SHIFT) / 1000,
                **({} if math.isnan(value) else {"value": value}),
            }
            for record, packed_event, value in zip(event_records, pairs[:, 1].tolist(), values.tolist(), strict=True)
        ],
        "items": [_convert_record(ItemRecord.unpack(record)) for record in items if record],
        "follows": sorted(filter(None, follows)),
        "blocks": sorted(filter(None, blocks)),
        "interests": get_interests(user_document),
        "attributes": get_user_attributes(user_document),
        "mutes": asdict(get_mutes(user_document)),
        "audience": next(name for name, value in AUDIENCES.items() if value == flags),
        "suspended": is_suspended(user_document),
        "exposures": runtime.compiled_config.exposure.count_exposures(exposure_document, runtime.now()),
        **(yield from export_feedback(runtime, user_digest)),
    }


def forget_user(runtime: Runtime, user: str) -> Steps[None]:
    """Erase a user. Their documents are cleared last, so that a retry after a crash finds all references to them."""
    yield OFFLOAD_TO_THREAD
    keys = runtime.keys
    user_digest = hash_user_id(user)
    erasure_time = round(runtime.now() * 1000)
    yield from prepare_write(keys)
    yield from _erase_catalogue_records(runtime, user, erasure_time)

    (user_document,) = yield from read_documents(keys, [user_digest], USER_DOCUMENT)
    if is_suspended(user_document):  # builds omit their feedback, so retracting it could remove other users' counts
        yield from runtime.feedback.delete_expired_rows([user_digest], erasure_time)
    followers = {follower: {user_digest} for follower in (yield from read_followers(keys, user_digest))}
    yield from update_relationships(keys, FOLLOWS_FIELD, followers, False, {})
    yield from sync_reverse_index(keys, FOLLOWS_FIELD, followers, False, {})
    authors = {field: set(get_digests(user_document, field)) for field in (FOLLOWS_FIELD, BLOCKS_FIELD)}
    for field, digests in authors.items():
        yield from write_reverse_index(keys, field, {user_digest: digests}, False, {})

    def clear_document(document: VersionedHash) -> None:
        retained = {
            EVENTS_FIELD,
            VALUES_FIELD,
            SEGMENTED_FIELD,
            DISCOUNT_BOUND_FIELD,
            ERASED_AT_FIELD,
        }  # for `erase_events`
        if document.kind == USER_DOCUMENT:
            for field, digests in authors.items():  # a concurrent call may have added relationships
                digests.update(get_digests(document, field))
            if BLOCKED_BY_FIELD in document.fields:  # other users' blocks stay in force, and their exports need the id
                retained |= {BLOCKED_BY_FIELD, ID_FIELD}
        for field in document.list_fields():
            if get_root_field(field) not in retained:
                document.put(field, b"")
        if document.kind != IDEMPOTENCY_DOCUMENT:
            document.put(ERASED_AT_FIELD, b"%d" % max(erasure_time, get_erasure_time(document)))
        document.ttl_seconds = 0 if document.kind == USER_DOCUMENT else runtime.compiled_config.exposure.ttl_seconds

    for kind in (EXPOSURE_DOCUMENT, IDEMPOTENCY_DOCUMENT, USER_DOCUMENT):
        yield from update_documents(keys, [user_digest], kind, clear_document, select_no_rows)
    for field, digests in authors.items():
        yield from sync_reverse_index(keys, field, {user_digest: digests}, False, {})
    yield from _erase_all_events(runtime, user_document, erasure_time)
    yield from sync_event_counts(runtime, user_digest)
    yield from erase_feedback(runtime, [user_digest])


def _erase_all_events(runtime: Runtime, document: VersionedHash, erasure_time: int) -> Steps[None]:
    """Erase the events of a range of items at a time, which `document` bounds, and then any that arrived meanwhile."""
    items = np.sort(get_event_pairs(document)[:, 0])
    bounds = np.unique(items[::MAX_EVENTS_PER_COMMIT]).tolist()
    has_changed = False

    def erase_batch(document: VersionedHash) -> None:
        nonlocal has_changed
        erase_events(document, erasure_time)
        has_changed = document.is_changed

    for first, following in pairwise(bounds):
        ranges = np.array([[first, MIN_WORD, following - 1, MAX_WORD]])
        for _ in range(int(np.ptp(items.searchsorted([first, following]))) // MAX_EVENTS_PER_COMMIT + 1):
            yield from update_documents(
                runtime.keys, [document.user_digest], USER_DOCUMENT, erase_batch, partial(select_ranges, ranges)
            )
    for _ in range(len(items) // MAX_EVENTS_PER_COMMIT + 2):
        yield from update_documents(runtime.keys, [document.user_digest], USER_DOCUMENT, erase_batch)
        if not has_changed:
            break


def _erase_catalogue_records(runtime: Runtime, user: str, erasure_time: int) -> Steps[None]:
    """Replace the user's items with tombstones and reset their audience. `erasure_time` is in milliseconds."""
    user_digest = hash_user_id(user)

    def erase_item(_: int, old: bytes) -> bytes:
        return item_records.make_tombstone(old) if old and ItemRecord.unpack(old).author == user else old

    # Store the erasure time first: a concurrent item write either precedes it and is found below, or is dropped.
    yield from runtime.items.mark_forgotten({user_digest: erasure_time})
    item_keys = yield from _find_authored_keys(runtime, user)
    yield from runtime.items.update_records(item_keys, erase_item, trim_log=True)
    public_record = ItemRecord("", item_records.AUDIENCE).pack(to_key(user_digest))
    audiences = CatalogueStore(runtime.keys, audiences=True)
    yield from audiences.update_records([to_key(user_digest)], lambda _, old: old and public_record, trim_log=True)


def reset_exposure(runtime: Runtime, user: str, scope_name: str | None) -> Steps[None]:
    """Clear the scope `scope_name`, or for None the user's whole exposure document, except its erasure time."""
    scope = runtime.compiled_config.get_exposure_scope(scope_name)

    def clear_document(document: VersionedHash) -> None:
        for field in document.list_fields():
            if field != ERASED_AT_FIELD and (scope_name is None or field in scope):
                document.put(field, b"")

    yield from prepare_write(runtime.keys)
    yield from update_documents(runtime.keys, [hash_user_id(user)], EXPOSURE_DOCUMENT, clear_document)


def _find_authored_keys(runtime: Runtime, author: str) -> Steps[list[int]]:
    catalogue = (yield from runtime.replica.get_current_view(runtime.now())).catalogue
    keys: list[int] = catalogue.row_index.keys[find_authored_rows(catalogue, author)].tolist()
    return keys


def _convert_record(record: ItemRecord) -> dict[str, Any]:
    """Return `record` as an element of `export_user`'s items."""
    fields = asdict(record) | {"tags": list(record.tags), "removed": bool(record.flags & REMOVED)}
    fields["embedding"] = unpack_embedding(record.embedding) if record.embedding else None
    del fields["flags"]
    return fields
