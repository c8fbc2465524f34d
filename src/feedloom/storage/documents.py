"""Documents: Redis hashes that hold one user's state, are read whole, and are written by compare-and-set.

The rules for changing state stay in Python. One script, `lua/compare_and_set.lua`, makes any change atomic.
A long list of events or feedback rows moves out of its document; see `storage.segmented_fields`.
"""

import os
from collections.abc import Callable, Collection, Sequence
from itertools import batched
from typing import Any

from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Words
from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.change_log import ChangeLog, create_token
from feedloom.storage.keys import Keyspace, UserDigest, get_partition
from feedloom.storage.segments import RangeSelector, select_all_rows
from feedloom.storage.steps import Command, Script, Steps, parse_map_reply
lazy from feedloom.storage.event_segments import EventSegments
lazy from feedloom.storage.feedback_segments import FeedbackSegments
lazy from feedloom.storage.segmented_fields import SegmentedFields, load_segments, prepare_segments

# The kinds of document, as they appear in key names.
USER_DOCUMENT = "u"  # source data: events, relationships and interests
EXPOSURE_DOCUMENT = "x"
IDEMPOTENCY_DOCUMENT = "r"
FEEDBACK_DOCUMENT = "i"
SEGMENTS_SUFFIX = "s"  # follows the kind in the key of a document's segments

VERSION_FIELD = b"v"
SEGMENTED_FIELD = b"seg"  # present if the document has segments
CHUNK_BYTES = 32 * 1024 - 16  # in a chunk of a long value; it just fits one of the size classes of Redis's allocator
_METADATA_FIELDS = (VERSION_FIELD, b"s")  # the commit scripts write these
_TOKEN_BYTES = 8
_VERSION_HISTORY_BYTES = 7 * _TOKEN_BYTES
READ_BATCH_SIZE = 1024
_WRITE_BATCH_SIZE = 128
_MAX_WRITE_BYTES = 1 << 19


class CommitScript:
    """A script that calls `compare_and_set`, which must be the last but one of the files `names`."""

    def __init__(self, *names: str) -> None:
        self._plain_script = Script(*names)
        self._segment_script = Script(*names[:-1], "write_segments", names[-1])

    def __call__(self, documents: Sequence[VersionedHash], keys: list[Any], arguments: list[Any]) -> Command:
        """Return the command for a batch from `prepare_commits`."""
        if (segment_arguments := documents[0].segment_arguments) is None:
            return self._plain_script(keys, arguments)
        return self._segment_script([*keys, documents[0].segments_key], arguments + segment_arguments)


_COMMIT = CommitScript("compare_and_set", "commit")
_COMMIT_USERS = CommitScript("append_log", "compare_and_set", "commit_users")


class VersionedHash:
    """A local copy of a document. `put` changes the copy, and a commit sends only the chunks that differ.

    A long value is stored in the hash fields `name`, `name/1`, `name/2` and so on. `fields` holds those chunks.
    """

    # These three are set only for a long history.
    segments: SegmentedFields | None = None  # the tables whose selected rows the fields present
    segment_arguments: list[Any] | None = None  # for `lua/write_segments.lua`
    now_ms = 0  # the time of the change, if it is known

    def __init__(self, key: str, user_digest: UserDigest, kind: str, reply: Any) -> None:
        """`reply` is the reply to HGETALL on `key`."""
        self.key = key
        self.user_digest = user_digest
        self.kind = kind
        self.fields = parse_map_reply(reply)
        self.deltas = b""  # the summary changes that the commit appends to the outbox; see storage.events
        self.count_deltas = b""  # the block of changed events that it appends to the event count log
        self.ttl_seconds = 0  # 0 sets no expiry
        self._changes: dict[bytes, bytes] = {}  # an empty chunk is a deletion

    def get(self, field: bytes) -> bytes:
        """Return the value of `field` with its chunks joined, or b"" if it has none."""
        chunk = self.fields.get(field, b"")
        if len(chunk) < CHUNK_BYTES:
            return chunk
        chunks = [chunk]
        while chunk := self.fields.get(b"%s/%d" % (field, len(chunks)), b""):
            chunks.append(chunk)
        return b"".join(chunks)

    def get_words(self, field: bytes) -> Words:
        """Return the value of `field` as a read-only int64 array."""
        return unpack_int64(self.get(field))

    def put(self, field: bytes, value: bytes) -> None:
        """Set `field` to `value` in this copy. An empty `value` deletes the field."""
        chunk_field = field
        start = 0
        while start < len(value) or chunk_field in self.fields:
            chunk = value[start : start + CHUNK_BYTES]
            if chunk != self.fields.get(chunk_field, b""):
                self.fields[chunk_field] = chunk
                self._changes[chunk_field] = chunk
            if len(chunk) < CHUNK_BYTES and field + b"/1" not in self.fields:
                break
            start += CHUNK_BYTES
            chunk_field = b"%s/%d" % (field, start // CHUNK_BYTES)

    def list_fields(self) -> list[bytes]:
        """Return the fields that have a value, without the metadata fields."""
        return [
            field
            for field, chunk in self.fields.items()
            if chunk and b"/" not in field and field not in _METADATA_FIELDS
        ]

    @property
    def is_changed(self) -> bool:
        """Whether `put` has changed any chunk."""
        return bool(self._changes)

    @property
    def segments_key(self) -> str:
        prefix, _, user = self.key.rpartition(":")
        return f"{prefix}{SEGMENTS_SUFFIX}:{user}"

    def has_changed(self, fields: Collection[bytes]) -> bool:
        """Return whether `put` has changed any of `fields`."""
        return any(chunk_field.partition(b"/")[0] in fields for chunk_field in self._changes)

    def forget_changes(self, fields: Collection[bytes]) -> None:
        """Treat the present values of `fields` as the stored ones."""
        self._changes = {name: chunk for name, chunk in self._changes.items() if name.partition(b"/")[0] not in fields}

    def _make_script_arguments(self, new_version: bytes) -> list[Any]:
        """Return this document's arguments for `lua/compare_and_set.lua`."""
        fields_and_values: list[bytes] = []
        deleted_fields = []
        for field, chunk in self._changes.items():
            if chunk:
                fields_and_values += (field, chunk)
            else:
                deleted_fields.append(field)
        return [
            self.fields.get(VERSION_FIELD, b""),
            new_version,
            self.ttl_seconds,
            len(fields_and_values),
            len(deleted_fields),
            *fields_and_values,
            *deleted_fields,
        ]


def get_outbox(keys: Keyspace, partition: int) -> ChangeLog:
    """Return the log of the summary changes in `partition`."""
    return ChangeLog(keys.partition_prefixes[partition] + "outbox")


def get_event_count_log(keys: Keyspace, partition: int) -> ChangeLog:
    """Return the log of the counted events that were added or removed in `partition`, as `feedback_rows` blocks."""
    return ChangeLog(keys.partition_prefixes[partition] + "event-counts")


def get_user_set_key(keys: Keyspace, partition: int) -> str:
    """Return the key of the set of the users in `partition` who have a user document."""
    return keys.partition_prefixes[partition] + "people"


def read_documents(
    keys: Keyspace, users: Sequence[UserDigest], kind: str, select: RangeSelector = select_all_rows
) -> Steps[list[VersionedHash]]:
    """Return the document of `kind` for each of `users`. A missing document is empty.

    Segmented documents take a second round trip, and have the rows that `select` chooses.
    """
    document_keys = [keys.get_user_key(user, kind) for user in users]
    replies = yield [("HGETALL", key) for key in document_keys]
    documents = [
        VersionedHash(key=key, user_digest=user, kind=kind, reply=reply)
        for key, user, reply in zip(document_keys, users, replies, strict=True)
    ]
    yield from load_selected_rows(documents, select)
    return documents


def load_selected_rows(documents: Sequence[VersionedHash], select: RangeSelector = select_all_rows) -> Steps[None]:
    """Read the rows that `select` chooses for those of `documents`, which are of one kind, that are segmented."""
    if segmented := [document for document in documents if SEGMENTED_FIELD in document.fields]:
        yield from load_segments(segmented, _get_segments_type(segmented[0].kind), select)


def prepare_commits(documents: Sequence[VersionedHash]) -> Steps[list[list[VersionedHash]]]:
    """Return the changed `documents`, which are of one kind, in batches for a `CommitScript`."""
    changed = [document for document in documents if document.is_changed]
    if changed and changed[0].kind in (USER_DOCUMENT, FEEDBACK_DOCUMENT):
        yield from prepare_segments(changed, _get_segments_type(changed[0].kind))
    alone = [[document] for document in changed if document.segment_arguments is not None]
    return alone + _split_into_commits([document for document in changed if document.segment_arguments is None])


def _get_segments_type(kind: str) -> type[SegmentedFields]:
    return EventSegments if kind == USER_DOCUMENT else FeedbackSegments


def scan_documents(keys: Keyspace, partition: int, visit: Callable[[list[VersionedHash]], Steps[None]]) -> Steps[None]:
    """Call `visit` with batches of the user documents in `partition`. Each document is visited once."""

    def read_batch(users: list[UserDigest]) -> Steps[None]:
        yield from visit((yield from read_documents(keys, users, USER_DOCUMENT)))

    return scan_user_set(get_user_set_key(keys, partition), read_batch)


def scan_user_set(user_set_key: str | bytes, visit: Callable[[list[UserDigest]], Steps[None]]) -> Steps[None]:
    """Call `visit` with batches of the members of a set of user digests. Each member is visited once."""
    cursor = b"0"
    visited_users: set[UserDigest] = set()
    while True:
        ((cursor, members),) = yield [("SSCAN", user_set_key, cursor, "COUNT", READ_BATCH_SIZE // 2)]
        if users := list(set(members) - visited_users):
            visited_users.update(users)
            yield from visit(users)
        if int(cursor) == 0:
            return


def make_commit_command(keys: Keyspace, documents: Sequence[VersionedHash], stop_on_conflict: bool = False) -> Command:
    """Return the command that writes `documents`, which are of one partition.

    Its reply lists the indices of those that another writer changed first, and may be None if there are none. With
    `stop_on_conflict`, which does not apply to user documents, a conflict also stops the writes of the later documents.
    """
    if documents[0].kind == USER_DOCUMENT:
        return _make_user_commit_command(keys, documents, os.urandom(_TOKEN_BYTES))
    script_keys, arguments = make_document_arguments(documents)
    return _COMMIT(documents, script_keys, [b"1" if stop_on_conflict else b"0", *arguments])


def make_document_arguments(documents: Sequence[VersionedHash]) -> tuple[list[Any], list[Any]]:
    """Return the keys of `documents`, and their concatenated arguments for `lua/compare_and_set.lua`."""
    token = os.urandom(_TOKEN_BYTES)
    script_keys = []
    arguments: list[Any] = []
    for document in documents:
        # A served page's commit is not idempotent. Keeping recent writers' tokens lets the script recognise a resend.
        new_version = token + document.fields.get(VERSION_FIELD, b"")[:_VERSION_HISTORY_BYTES]
        script_keys.append(document.key)
        arguments += document._make_script_arguments(new_version)
    return script_keys, arguments


def update_documents(
    keys: Keyspace,
    users: Sequence[UserDigest],
    kind: str,
    change: Callable[[VersionedHash], None],
    select: RangeSelector = select_all_rows,
) -> Steps[None]:
    """Apply `change` atomically to the document of each of `users`. After a conflict it runs again on a new copy.

    In a segmented document, `change` gets the rows that `select` chooses, and may add rows only in those ranges.
    """
    for user_batch in batched(sorted(users, key=get_partition), READ_BATCH_SIZE):
        pending_users: Sequence[UserDigest] = user_batch
        backoff = ConflictBackoff()
        while True:
            documents = yield from read_documents(keys, pending_users, kind, select)
            for document in documents:
                change(document)
            batches = yield from prepare_commits(documents)
            replies = yield [make_commit_command(keys, batch) for batch in batches]
            conflicts = [
                batch[index] for batch, indices in zip(batches, replies, strict=True) for index in indices or ()
            ]
            if not conflicts:
                break
            pending_users = [document.user_digest for document in conflicts]
            yield backoff.record_conflict(conflicts[0].key)


def _make_user_commit_command(keys: Keyspace, documents: Sequence[VersionedHash], new_version: bytes) -> Command:
    """Return the command that writes user documents, appends their deltas to the outbox, and registers new users."""
    partition = get_partition(documents[0].user_digest)
    outbox = get_outbox(keys, partition)
    count_log = get_event_count_log(keys, partition)
    script_keys = [outbox.stream, outbox.head, get_user_set_key(keys, partition), count_log.stream, count_log.head]
    arguments: list[Any] = [create_token()]
    for document in documents:
        new_user = b"" if VERSION_FIELD in document.fields else document.user_digest
        script_keys.append(document.key)
        arguments += (new_user, document.deltas, document.count_deltas, *document._make_script_arguments(new_version))
    return _COMMIT_USERS(documents, script_keys, arguments)


def _split_into_commits(documents: list[VersionedHash]) -> list[list[VersionedHash]]:
    """Split `documents` into runs of one partition, each small enough that its script blocks Redis only briefly."""
    batches: list[list[VersionedHash]] = []
    batch_partition = -1
    batch_bytes = 0
    for document in documents:
        partition = get_partition(document.user_digest)
        document_bytes = sum(map(len, document._changes.values())) + len(document.deltas)
        batch_bytes += document_bytes
        if partition != batch_partition or len(batches[-1]) == _WRITE_BATCH_SIZE or batch_bytes > _MAX_WRITE_BYTES:
            batches.append([])
            batch_partition = partition
            batch_bytes = document_bytes
        batches[-1].append(document)
    return batches
