"""Restores an export into a namespace. Existing data is assumed to be newer, and is kept."""

from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from operator import itemgetter, truediv
from typing import Any

import numpy as np

from feedloom.builder.build import ProgressCallback
from feedloom.engine import Engine, privacy
from feedloom.engine.baskets import add_baskets
from feedloom.engine.events import record_events
from feedloom.engine.feedback import erase_feedback
from feedloom.engine.mutes import merge_mutes
from feedloom.engine.runtime import Runtime
from feedloom.engine.suspension import set_suspended
from feedloom.filtering.exposure import merge_exposure_field
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Words
from feedloom.operations.archive import Archive, DirectoryPath, Row
from feedloom.operations.deployments import restore_deployments
from feedloom.operations.embedding_rows import restore_embedding, restore_space
from feedloom.operations.exporter import FLAGS, ITEM_FIELDS
from feedloom.operations.feedback_archive import restore_feedback, restore_item_totals
from feedloom.records import Event, accept_long_integer_ids
from feedloom.storage import item_records
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.documents import EXPOSURE_DOCUMENT, USER_DOCUMENT, VersionedHash, scan_documents, update_documents
from feedloom.storage.event_values import (
    expand_values,
)
from feedloom.storage.events import (
    ERASED_AT_FIELD,
    MAX_EVENTS_PER_COMMIT,
    apply_events,
    delete_expired_events,
    get_erasure_time,
    get_event_pairs,
)
from feedloom.storage.item_records import ADDED, AUDIENCE, AUDIENCES, ERASED, REMOVED, ItemRecord
from feedloom.storage.keys import PARTITION_COUNT, UserDigest, hash_item_id, hash_user_id, to_key
from feedloom.storage.migration import prepare_write
from feedloom.storage.moved_events import add_moved
from feedloom.storage.mutes import MUTE_KINDS, Mutes, update_mutes
from feedloom.storage.stamps import ANY_TIME, TIME_SHIFT, UNDONE, compute_type_code
from feedloom.storage.steps import Steps
from feedloom.storage.users import (
    ATTRIBUTES_FIELD,
    ID_FIELD,
    INTERESTS_FIELD,
    update_blocks,
    update_follows,
    write_json_field,
)

_BATCH_SIZE = 100_000
_ITEM_BATCH_SIZE = 4096  # an item may have a long text or embedding
_SMALL_BATCH_SIZE = 1024  # for kinds whose rows are large


def restore(engine: Engine, source: Archive | DirectoryPath, progress: ProgressCallback = lambda *_: None) -> None:
    """Restore the export `source`. Call `engine.build()` afterwards. An interrupted restore can be rerun."""
    archive = source if isinstance(source, Archive) else Archive(source)
    keys = engine.service.runtime.keys
    engine.executor.run(prepare_write(keys))
    # First, because the deployed retention and exposure settings apply to the rest.
    engine.executor.run(restore_deployments(keys, archive))
    engine.executor.run(engine.service.follower.update())
    with accept_long_integer_ids():
        engine.executor.run(_Restorer(engine.service.runtime, archive).run(progress))


class _Restorer:
    def __init__(self, runtime: Runtime, archive: Archive) -> None:
        self.runtime = runtime
        self.keys = runtime.keys
        self.archive = archive
        self.space_version = 0  # of the restored embeddings
        self.erased_since_export: set[UserDigest] = set()  # their rows are not restored
        self.erased_in_archive: set[UserDigest] = set()  # but not yet in the namespace

    def run(self, progress: ProgressCallback) -> Steps[None]:
        self.space_version = yield from restore_space(self.keys, self.archive.manifest.embedding_space)
        yield from self._reconcile_erasures()
        # Data that hides items precedes the items, because requests may be served during the restore.
        writers: dict[str, tuple[Callable[[Sequence[Row]], Steps[None]], int]] = {
            "audiences": (self._restore_audiences, _BATCH_SIZE),
            "suspensions": (self._restore_suspensions, _SMALL_BATCH_SIZE),
            "blocks": (lambda rows: update_blocks(self.keys, _get_user_author_pairs(rows), True), _BATCH_SIZE),
            "mutes": (self._restore_mutes, _SMALL_BATCH_SIZE),
            "user_attributes": (self._restore_user_attributes, _SMALL_BATCH_SIZE),
            "exposures": (self._restore_exposures, _SMALL_BATCH_SIZE),
            "items": (self._restore_items, _ITEM_BATCH_SIZE),
            "ids": (self._restore_items, _BATCH_SIZE),
            # After "ids", so that a rerun computes the same `erased_in_archive`.
            "people": (self._restore_users, _SMALL_BATCH_SIZE),
            "follows": (lambda rows: update_follows(self.keys, _get_user_author_pairs(rows), True), _BATCH_SIZE),
            "interests": (self._restore_interests, _BATCH_SIZE),
            "baskets": (self._restore_baskets, _SMALL_BATCH_SIZE),
            "events": (self._restore_events, _BATCH_SIZE),
            "item_totals": (partial(restore_item_totals, self.runtime), _BATCH_SIZE),
            "feedback": (partial(restore_feedback, self.runtime), _SMALL_BATCH_SIZE),
        }
        for kind, (write_rows, batch_size) in writers.items():
            for i, rows in enumerate(batched(self._read_rows(kind), batch_size)):
                progress(f"Restoring {kind}", i * batch_size, 0)
                yield from write_rows(rows)

    def _reconcile_erasures(self) -> Steps[None]:
        """Compare the archive's erasure times with the namespace's, and apply those that the namespace lacks."""
        archived_times = {bytes.fromhex(row["person"]): row["forgotten"] for row in self.archive.read_rows("people")}
        erasure_times = {user_digest: time for user_digest, time in archived_times.items() if time != ANY_TIME}
        self.erased_in_archive = set(erasure_times)
        yield from self.runtime.items.mark_forgotten(erasure_times)
        users_to_erase: dict[str, int] = {}  # those whose stored events all precede their archived erasure time

        def compare_erasure_times(documents: list[VersionedHash]) -> Steps[None]:
            for document in documents:
                stored_time = get_erasure_time(document)
                archived_time = archived_times.get(document.user_digest, ANY_TIME)
                events = get_event_pairs(document)
                if stored_time > archived_time:
                    self.erased_since_export.add(document.user_digest)
                if stored_time >= archived_time:
                    self.erased_in_archive.discard(document.user_digest)
                elif len(events) and events[-1, 1] >> TIME_SHIFT <= archived_time and (user := document.get(ID_FIELD)):
                    users_to_erase[user.decode()] = archived_time
            yield []

        for partition in range(PARTITION_COUNT):
            yield from scan_documents(self.keys, partition, compare_erasure_times)
        # An author with an archived audience was active after the erasure. Erasing again would make them public.
        for row in self.archive.read_rows("audiences"):
            users_to_erase.pop(row["author"], None)
        for user, milliseconds in users_to_erase.items():
            yield from privacy.forget_user(replace(self.runtime, clock=partial(truediv, milliseconds, 1000)), user)

    def _read_rows(self, kind: str) -> Iterator[Row]:
        """Yield the rows of `kind` to restore: baskets are grouped, and erased users' items become tombstones."""
        rows = self.archive.read_rows(kind)
        if kind == "baskets":
            for name, group in groupby(rows, itemgetter("basket")):
                yield {"basket": name, "items": [row["item"] for row in group]}
            return
        for row in rows:
            if not (self.erased_since_export and self.erased_since_export.intersection(_get_row_users(row, kind))):
                yield row
            elif kind == "items":
                yield {"item": row["item"], "added": True, "removed": True, "erased": True}

    def _restore_audiences(self, rows: Sequence[Row]) -> Steps[None]:
        keys = [to_key(hash_user_id(row["author"])) for row in rows]

        def keep_or_create(i: int, old: bytes) -> bytes:
            return old or ItemRecord(rows[i]["author"], AUDIENCE | AUDIENCES[rows[i]["audience"]]).pack(keys[i])

        return CatalogueStore(self.keys, audiences=True).update_records(keys, keep_or_create)

    def _restore_suspensions(self, rows: Sequence[Row]) -> Steps[None]:
        for row in rows:
            yield from set_suspended(self.runtime, row["user"], True)

    def _restore_items(self, rows: Sequence[Row]) -> Steps[None]:
        def merge_record(i: int, old: bytes) -> bytes:
            row = rows[i]
            old_flags = item_records.get_flags(old) if old else 0
            item_records.check_same_id(old, row["item"])
            flags = sum(flag for name, flag in FLAGS.items() if row.get(name))
            if old_flags & ADDED:
                if not (flags & ERASED and flags & REMOVED):
                    return item_records.update_header(old, old_flags | flags & REMOVED)
                if (author := ItemRecord.unpack(old).author) is None or hash_user_id(
                    author
                ) not in self.erased_in_archive:
                    return old  # the id of an erased item has been reused
            fields: dict[str, Any] = {name: row[name] for name in ITEM_FIELDS if name in row}
            fields["embedding"] = restore_embedding(row, self.space_version)
            return ItemRecord(row["item"], flags | old_flags & REMOVED, **fields).pack()

        return self.runtime.items.update_records([hash_item_id(row["item"]) for row in rows], merge_record)

    def _restore_users(self, rows: Sequence[Row]) -> Steps[None]:
        """Restore erasure times, the hashes of moved events, and the events that the export left packed."""
        rows_by_user = {bytes.fromhex(row["person"]): row for row in rows}
        pairs = {user_digest: _decode_packed_events(row) for user_digest, row in rows_by_user.items()}

        def restore_erasure(document: VersionedHash) -> None:
            row = rows_by_user[document.user_digest]
            if row["forgotten"] > get_erasure_time(document):
                document.put(ERASED_AT_FIELD, b"%d" % row["forgotten"])
            delete_expired_events(document, row["forgotten"])
            if len(moved := unpack_int64(b64decode(row.get("moved", "")))):
                add_moved(document, moved[1:], int(moved[0]))
            if "user" in row:
                document.put(ID_FIELD, row["user"].encode())

        yield from update_documents(self.keys, list(rows_by_user), USER_DOCUMENT, restore_erasure)
        for user_digest in (yield from self.runtime.feedback.select_registered(list(rows_by_user))):
            yield from erase_feedback(self.runtime, [user_digest], rows_by_user[user_digest]["forgotten"])
        for is_undone in (True, False):
            remaining = {
                user_digest: events[events[:, 1] & UNDONE == is_undone] for user_digest, events in pairs.items()
            }
            while remaining := {user_digest: events for user_digest, events in remaining.items() if len(events)}:

                def apply_batch(
                    document: VersionedHash, remaining: dict[UserDigest, Any] = remaining, is_undone: bool = is_undone
                ) -> None:
                    events = remaining[document.user_digest][:MAX_EVENTS_PER_COMMIT]
                    values = events[:, 2].copy().view(float)
                    apply_events(document, events[:, 0].copy(), events[:, 1] & ~UNDONE, values, is_undone)

                yield from update_documents(self.keys, list(remaining), USER_DOCUMENT, apply_batch)
                remaining = {user_digest: events[MAX_EVENTS_PER_COMMIT:] for user_digest, events in remaining.items()}

    def _restore_exposures(self, rows: Sequence[Row]) -> Steps[None]:
        fields_by_user = {bytes.fromhex(row["person"]): row["parts"] for row in rows}

        def merge_fields(document: VersionedHash) -> None:
            for name, encoded in fields_by_user[document.user_digest].items():
                merge_exposure_field(document, name.encode(), b64decode(encoded))
            document.ttl_seconds = self.runtime.compiled_config.exposure.ttl_seconds

        return update_documents(self.keys, list(fields_by_user), EXPOSURE_DOCUMENT, merge_fields)

    def _restore_interests(self, rows: Sequence[Row]) -> Steps[None]:
        return write_json_field(self.keys, INTERESTS_FIELD, {row["user"]: row["tags"] for row in rows}, replace=False)

    def _restore_user_attributes(self, rows: Sequence[Row]) -> Steps[None]:
        attributes = {row["user"]: row["attributes"] for row in rows}
        return write_json_field(self.keys, ATTRIBUTES_FIELD, attributes, replace=False)

    def _restore_mutes(self, rows: Sequence[Row]) -> Steps[None]:
        mutes = {row["user"]: Mutes(**{kind: row[kind] for kind in MUTE_KINDS}) for row in rows}
        return update_mutes(self.keys, {user: partial(merge_mutes, added) for user, added in mutes.items()})

    def _restore_baskets(self, rows: Sequence[Row]) -> Steps[None]:
        exists_flags = yield from self.runtime.baskets.check_existence([row["basket"].encode() for row in rows])
        new_baskets = {
            row["basket"]: row["items"] for row, exists in zip(rows, exists_flags, strict=True) if not exists
        }
        yield from add_baskets(self.runtime, new_baskets)

    def _restore_events(self, rows: Sequence[Row]) -> Steps[None]:
        # Accept the archive's event types even if the configuration no longer declares them.
        compiled_config = copy(self.runtime.compiled_config)
        compiled_config.type_codes = compiled_config.type_codes | {
            name: compute_type_code(name) for name in {row["type"] for row in rows}
        }
        events = [Event(row["user"], row["item"], row["type"], row["time"], row.get("value")) for row in rows]
        return record_events(replace(self.runtime, compiled_config=compiled_config), events, undo=False)


def _decode_packed_events(row: Row) -> Words:
    """Return the events in a row of `people`, with shape (count, 3): item key, stamp, and the bits of the value."""
    pairs = unpack_int64(b64decode(row["events"])).reshape(-1, 2)
    values = expand_values(np.frombuffer(b64decode(row.get("values", "")), "<f8"), len(pairs))
    return np.column_stack([pairs, values.view(np.int64)])


def _get_user_author_pairs(rows: Sequence[Row]) -> list[tuple[str, str]]:
    return [(row["user"], row["author"]) for row in rows]


def _get_row_users(row: Row, kind: str) -> list[UserDigest]:
    """Return the users whose erasure deletes `row`. A block outlasts the erasure of its author."""
    fields = ("user",) if kind == "blocks" else ("user", "author")
    user_digests = [hash_user_id(row[field]) for field in fields if field in row]
    return [*user_digests, bytes.fromhex(row["person"])] if "person" in row else user_digests
