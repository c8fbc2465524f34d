"""Moves one user's data to another.

Each step adds to the target, which is idempotent, and then deletes from the source only what it added. So a crash loses
nothing, a retry completes the merge, and a concurrent write to the source is left for the next merge.
"""

import json
from dataclasses import asdict
from functools import partial
from itertools import batched

import numpy as np

from feedloom.engine.arguments import MAX_LIST_LENGTH
from feedloom.engine.exposure_merge import move_exposure
from feedloom.engine.feedback import erase_feedback, update_feedback
from feedloom.engine.mutes import set_mutes
from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.runtime import Runtime
from feedloom.errors import InputError, format_value
from feedloom.index.removed_items import find_authored_rows
from feedloom.records import MAX_LABELS, count_attribute_values
from feedloom.storage.digest_sets import get_digests
from feedloom.storage.documents import READ_BATCH_SIZE, USER_DOCUMENT, VersionedHash, read_documents, update_documents
from feedloom.storage.event_values import Values, expand_values, select_values
from feedloom.storage.events import (
    MAX_EVENTS_PER_COMMIT,
    apply_events,
    delete_events,
    get_event_pairs,
    get_event_values,
)
from feedloom.storage.feedback import IMPRESSIONS_FIELD
from feedloom.storage.keys import UserDigest, get_partition, hash_user_id
from feedloom.storage.migration import prepare_write
from feedloom.storage.moved_events import add_moved, hash_events, hash_impressions, remove_moved
from feedloom.storage.mutes import Mutes, get_mutes, update_mutes
from feedloom.storage.pages import get_layout_id, get_page_time
from feedloom.storage.segments import make_ranges, select_no_rows, select_ranges
from feedloom.storage.stamps import COUNTED, FLAG_MASK, TIME_SHIFT, UNDONE
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps
from feedloom.storage.summaries import EventPairs
from feedloom.storage.suspension import is_suspended
from feedloom.storage.users import (
    ATTRIBUTES_FIELD,
    BLOCKED_BY_FIELD,
    BLOCKS_FIELD,
    FOLLOWS_FIELD,
    ID_FIELD,
    INTERESTS_FIELD,
    get_interests,
    get_user_attributes,
    read_user_ids,
    update_blocks,
    update_follows,
)


def merge_users(runtime: Runtime, source: str, target: str) -> Steps[None]:
    """Move the data of `source` to `target`. Items, followers and the audience stay with `source`."""
    if source == target:
        return
    yield OFFLOAD_TO_THREAD
    yield from prepare_write(runtime.keys)
    source_digest = hash_user_id(source)
    (document,) = yield from read_documents(runtime.keys, [source_digest], USER_DOCUMENT)
    if is_suspended(document):  # otherwise its discounted events would count for `target`
        raise InputError(f"source {format_value(source)} is suspended; call reinstate_user before merging it", "source")
    yield from _move_mutes(runtime, document, source, target)  # first, because it can raise InputError
    yield from _move_relationships(runtime, document, source, target)
    yield from move_exposure(runtime, source_digest, hash_user_id(target))
    yield from _move_profile(runtime, document, target)
    yield from _move_events(runtime, document, target)
    yield from _move_feedback(runtime, source_digest, hash_user_id(target))


def _move_mutes(runtime: Runtime, document: VersionedHash, source: str, target: str) -> Steps[None]:
    mutes = get_mutes(document)
    if mutes != Mutes():
        values = asdict(mutes) | {"authors": [author for author in mutes.authors if author != target]}
        yield from set_mutes(runtime, target, values, is_muted=True)
        yield from update_mutes(runtime.keys, {source: lambda stored: Mutes() if stored == mutes else stored})


def _move_relationships(runtime: Runtime, document: VersionedHash, source: str, target: str) -> Steps[None]:
    """Move the follows and blocks of `source`, and extend other users' blocks of it to `target`."""
    keys = runtime.keys
    for batch in batched(get_digests(document, BLOCKED_BY_FIELD), READ_BATCH_SIZE):
        blockers = [
            blocker.get(ID_FIELD).decode()
            for blocker in (yield from read_documents(keys, batch, USER_DOCUMENT, select_no_rows))
            if document.user_digest in get_digests(blocker, BLOCKS_FIELD)  # the reverse index may have extra entries
        ]
        yield from update_blocks(keys, [(user, target) for user in blockers if user not in (source, target)], True)
    for field, write_pairs in ((BLOCKS_FIELD, update_blocks), (FOLLOWS_FIELD, update_follows)):
        authors = [*filter(None, (yield from read_user_ids(keys, get_digests(document, field))))]
        if not authors:
            continue
        yield from write_pairs(keys, [(target, author) for author in authors if author not in (source, target)], True)
        if field == BLOCKS_FIELD:
            catalogue = (yield from runtime.replica.get_current_view(runtime.now())).catalogue
            if len(find_authored_rows(catalogue, source)):
                continue  # the blocks still hide the items of `source`
        yield from write_pairs(keys, [(source, author) for author in authors], False)


def _move_profile(runtime: Runtime, source: VersionedHash, target: str) -> Steps[None]:
    """Add the interests and attributes that `target` lacks, up to the limit of each."""

    def add_fields(document: VersionedHash) -> None:
        interests = list(dict.fromkeys([*get_interests(document), *get_interests(source)]))[:MAX_LIST_LENGTH]
        attributes = get_user_attributes(document)
        for name, value in get_user_attributes(source).items():
            if count_attribute_values(attributes | {name: value}) <= MAX_LABELS:
                attributes.setdefault(name, value)
        for field, values in ((INTERESTS_FIELD, interests), (ATTRIBUTES_FIELD, attributes)):
            document.put(field, json.dumps(values).encode() if values else b"")
        document.put(ID_FIELD, target.encode())

    def delete_fields(document: VersionedHash) -> None:
        for field in (INTERESTS_FIELD, ATTRIBUTES_FIELD):
            if document.get(field) == source.get(field):
                document.put(field, b"")

    if INTERESTS_FIELD in source.fields or ATTRIBUTES_FIELD in source.fields:
        yield from update_documents(runtime.keys, [hash_user_id(target)], USER_DOCUMENT, add_fields, select_no_rows)
        yield from update_documents(runtime.keys, [source.user_digest], USER_DOCUMENT, delete_fields, select_no_rows)


def _move_events(runtime: Runtime, source: VersionedHash, target: str) -> Steps[None]:
    """Move undone events first, so that no event of `target` that they cancel is counted again."""
    all_pairs = get_event_pairs(source)
    all_values = get_event_values(source)
    for undone_flag in (UNDONE, 0):
        indices = np.flatnonzero(all_pairs[:, 1] & UNDONE == undone_flag)
        indices = indices[all_pairs[indices, 0].argsort(kind="stable")]  # so that each batch touches other segments
        for start in range(0, len(indices), MAX_EVENTS_PER_COMMIT):
            batch = np.sort(indices[start : start + MAX_EVENTS_PER_COMMIT])
            select = partial(select_ranges, make_ranges(np.unique(all_pairs[batch, 0])))
            events = all_pairs[batch], select_values(all_values, batch)
            add_batch = partial(_add_events, target, *events)
            yield from update_documents(runtime.keys, [hash_user_id(target)], USER_DOCUMENT, add_batch, select)
            yield from update_documents(
                runtime.keys, [source.user_digest], USER_DOCUMENT, partial(_delete_moved_events, *events), select
            )
    runtime.replica.expect_events()


def _add_events(user: str, pairs: EventPairs, values: Values, document: VersionedHash) -> None:
    """Add `pairs`, of which all or none are undone, to the `document` of `user`."""
    items = pairs[:, 0].copy()
    stamps = pairs[:, 1] & ~FLAG_MASK
    remove_moved(document, hash_events(items, stamps))
    apply_events(document, items, stamps, values, undo=bool(pairs[0, 1] & UNDONE))
    if document.is_changed:
        document.put(ID_FIELD, user.encode())


def _delete_moved_events(pairs: EventPairs, values: Values, document: VersionedHash) -> None:
    """Delete `pairs` from `document`, except those that were undone or got another value since they were read."""
    stored = get_event_pairs(document)
    is_moved = np.isin(_pack_events(stored, get_event_values(document)), _pack_events(pairs, values))
    delete_events(document, is_moved)
    add_moved(document, hash_events(*stored[is_moved].T), int(pairs[-1, 1]) >> TIME_SHIFT)


def _pack_events(pairs: EventPairs, values: Values) -> np.ndarray:
    """Return each event's item, stamp and value as one element, for comparison."""
    rows = np.column_stack([pairs & [-1, ~COUNTED], expand_values(values, len(pairs)).view(np.int64)])
    return np.ascontiguousarray(rows).view(f"S{3 * rows.itemsize}").ravel()


def _move_feedback(runtime: Runtime, source: UserDigest, target: UserDigest) -> Steps[None]:
    """Move pages and impressions, and derive the engagements of `target` from the merged data."""
    store = runtime.feedback
    ttl_seconds = runtime.compiled_config.feedback_ttl_seconds
    yield from flush_pending_pages(runtime)
    (feedback,) = yield from store.read_users([source], with_events=False)
    layouts = yield from store.pages.read_layouts(get_partition(source))
    for blocks in batched(feedback.pages, READ_BATCH_SIZE):
        yield [
            store.pages.make_add_command(target, block, layout.encode(), ttl_seconds)
            for block in blocks
            if (layout := layouts.get(get_layout_id(block)))
        ]
    impressions = feedback.document.get_words(IMPRESSIONS_FIELD)
    latest_ms = max([*map(get_page_time, feedback.pages), *(impressions[-1:] >> TIME_SHIFT).tolist()], default=None)
    hashes = hash_impressions(impressions[::2], impressions[1::2])
    if len(hashes):
        yield from update_documents(runtime.keys, [target], USER_DOCUMENT, partial(remove_moved, hashes=hashes))
    yield from update_feedback(runtime, [target], {target: impressions})
    if latest_ms is not None:
        mark_moved = partial(add_moved, hashes=hashes, latest_ms=latest_ms)
        yield from update_documents(runtime.keys, [source], USER_DOCUMENT, mark_moved)
        yield from erase_feedback(runtime, [source], latest_ms)
    yield from update_feedback(runtime, [source], {})  # after a crash, it may have engagements and no trials
