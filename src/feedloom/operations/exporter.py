"""Exports a namespace's source data to a directory, without interrupting serving."""

import math
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import batched

import numpy as np

from feedloom.builder.build import ProgressCallback
from feedloom.engine import Engine
from feedloom.engine.runtime import Runtime
from feedloom.errors import InputError
from feedloom.operations.archive import ArchiveWriter, DirectoryPath, Row, write_archive
from feedloom.operations.deployments import export_deployments
from feedloom.operations.embedding_rows import export_embedding
from feedloom.operations.feedback_archive import export_feedback
from feedloom.storage import baskets, item_records
from feedloom.storage.digest_sets import get_digests
from feedloom.storage.documents import EXPOSURE_DOCUMENT, USER_DOCUMENT, VersionedHash, read_documents
from feedloom.storage.embedding_space import EmbeddingSpace, read_space
from feedloom.storage.events import (
    ERASED_AT_FIELD,
    get_erasure_time,
    get_event_pairs,
    get_event_values,
    read_type_names,
)
from feedloom.storage.eviction import suspend_eviction_check
from feedloom.storage.inspection import scan_users
from feedloom.storage.item_records import ADDED, AUDIENCE, AUDIENCES, ERASED, REFERENCED, REMOVED, ItemRecord, to_json
from feedloom.storage.keys import UserDigest
from feedloom.storage.migration import prepare_read
from feedloom.storage.moved_events import MOVED_FIELD
from feedloom.storage.mutes import MUTES_FIELD, get_mutes
from feedloom.storage.stamps import COUNTED, TIME_SHIFT, TYPE_MASK, TYPE_SHIFT, UNDONE
from feedloom.storage.steps import Steps
from feedloom.storage.suspension import is_suspended
from feedloom.storage.users import (
    BLOCKS_FIELD,
    FOLLOWS_FIELD,
    ID_FIELD,
    get_interests,
    get_user_attributes,
    read_user_ids,
)

FLAGS = {"added": ADDED, "mentioned": REFERENCED, "removed": REMOVED, "erased": ERASED}
ITEM_FIELDS = (
    "author",
    "created",
    "expires",
    "lat",
    "lon",
    "quality",
    "title",
    "original",
    "tags",
    "attributes",
    "text",
)


@suspend_eviction_check()
def export(engine: Engine, directory: DirectoryPath, progress: ProgressCallback = lambda *_: None) -> dict[str, int]:
    """Write the namespace's source data to a new or empty directory, and return the row count of each kind.

    Concurrent writes to Redis may or may not be included.
    """
    runtime = engine.service.runtime
    executor = engine.executor
    executor.run(prepare_read(runtime.keys))
    space = executor.run(read_space(runtime.keys))
    with write_archive(directory, runtime.keys.namespace, runtime.now(), space if space.dimension else None) as writer:
        exporter = _Exporter(runtime, writer, space)
        progress("Exporting items", 0, 0)
        executor.run(exporter.add_catalogue())
        # Scan the keyspace instead of reading the user sets, which may have been evicted.
        for user_digests in scan_users(executor, runtime.keys, USER_DOCUMENT):
            progress("Exporting events", writer.row_counts["events"], 0)
            executor.run(exporter.add_users(user_digests))
        progress("Exporting baskets", 0, 0)
        executor.run(runtime.baskets.scan_records(exporter.add_baskets))
        for user_digests in scan_users(executor, runtime.keys, EXPOSURE_DOCUMENT):
            progress("Exporting exposures", writer.row_counts["exposures"], 0)
            documents = executor.run(read_documents(runtime.keys, user_digests, EXPOSURE_DOCUMENT))
            writer.add_rows(
                "exposures", [_make_exposure_row(document) for document in documents if document.list_fields()]
            )
        progress("Exporting feedback", 0, 0)
        export_feedback(executor, runtime, writer)
        executor.run(export_deployments(runtime.keys, writer))
        if not any(writer.row_counts.values()):
            raise InputError(f"the namespace {runtime.keys.namespace!r} is empty, so there is nothing to export")
    return writer.row_counts


class _Exporter:
    def __init__(self, runtime: Runtime, writer: ArchiveWriter, embedding_space: EmbeddingSpace) -> None:
        self.runtime = runtime
        self.writer = writer
        self.embedding_space = embedding_space
        # Ids by item key and names by type code, JSON-encoded once for all the events that reference them.
        self.item_ids: dict[int, str] = {}
        self.type_names: dict[int, str] = {}
        self.basket_ids: set[bytes] = set()

    def add_catalogue(self) -> Steps[None]:
        """Export all item and audience records, and load the event type names."""
        runtime = self.runtime
        records, _ = yield from runtime.items.load_records()
        for batch in batched(records, 4096):
            self._add_records(batch)
        names = {code: name for name, code in runtime.compiled_config.type_codes.items()}
        names |= yield from read_type_names(runtime.keys)
        self.type_names = {code: to_json(name) for code, name in names.items()}

    def _add_records(self, records: Sequence[bytes]) -> None:
        rows: dict[str, list[Row]] = {"items": [], "ids": [], "audiences": []}
        for packed in records:
            record = ItemRecord.unpack(packed)
            if record.flags & AUDIENCE:
                rows["audiences"] += [
                    {"author": record.id, "audience": name} for name, flag in AUDIENCES.items() if record.flags & flag
                ]
                continue
            self.item_ids[item_records.get_key(packed)] = to_json(record.id)
            row = {name: value for name in ITEM_FIELDS if (value := getattr(record, name)) not in (None, (), {})}
            row |= export_embedding(record.embedding, self.embedding_space)
            flags = {name: True for name, flag in FLAGS.items() if record.flags & flag}
            kind = "items" if record.flags & (ADDED | ERASED) == ADDED else "ids"
            rows[kind].append({"item": record.id, **row, **flags})
        for kind, kind_rows in rows.items():
            self.writer.add_rows(kind, kind_rows)

    def _add_missing_records(self, keys: Iterable[int]) -> Steps[None]:
        """Export the records of those `keys` that were added after the catalogue was read."""
        records = yield from self.runtime.items.read_records([key for key in set(keys) if key not in self.item_ids])
        self._add_records([record for record in records if record])

    def add_users(self, user_digests: list[UserDigest]) -> Steps[None]:
        """Export these users' events, follows, blocks, mutes, interests, attributes and suspensions."""
        documents = yield from read_documents(self.runtime.keys, user_digests, USER_DOCUMENT)
        yield from self._add_missing_records(
            np.concatenate([get_event_pairs(document)[:, 0] for document in documents]).tolist()
        )
        relationship_fields = {"follows": FOLLOWS_FIELD, "blocks": BLOCKS_FIELD}
        author_digests = list(
            {
                user_digest
                for document in documents
                for field in relationship_fields.values()
                for user_digest in get_digests(document, field)
            }
        )
        author_ids = dict(
            zip(author_digests, (yield from read_user_ids(self.runtime.keys, author_digests)), strict=True)
        )
        for document in documents:
            user = document.get(ID_FIELD).decode()
            self._add_events(document, user)
            for kind, field in relationship_fields.items():
                authors = filter(None, map(author_ids.get, get_digests(document, field)))
                self.writer.add_rows(kind, [{"user": user, "author": author} for author in authors])
            if tags := get_interests(document):
                self.writer.add_rows("interests", [{"user": user, "tags": tags}])
            if attributes := get_user_attributes(document):
                self.writer.add_rows("user_attributes", [{"user": user, "attributes": attributes}])
            if is_suspended(document):
                self.writer.add_rows("suspensions", [{"user": user}])
            if MUTES_FIELD in document.fields:
                self.writer.add_rows("mutes", [{"user": user, **asdict(get_mutes(document))}])

    def _add_events(self, document: VersionedHash, user: str) -> None:
        """Export a user's events. Undone events stay packed, because their item ids may never have been stored."""
        lines = []
        packed_pairs = []
        user_json = to_json(user)
        packed_values = []
        pairs = get_event_pairs(document).tolist()
        values = get_event_values(document).tolist() or [math.nan] * len(pairs)
        for (key, packed_event), value in zip(pairs, values, strict=True):
            item_json = self.item_ids.get(key)
            type_json = self.type_names.get(packed_event >> TYPE_SHIFT & TYPE_MASK)
            if user and item_json and type_json and not packed_event & UNDONE:
                seconds = (packed_event >> TIME_SHIFT) / 1000
                suffix = "" if math.isnan(value) else f',"value":{value!r}'
                lines.append(f'{{"user":{user_json},"item":{item_json},"type":{type_json},"time":{seconds}{suffix}}}\n')
            else:
                packed_pairs.append((key, packed_event & ~COUNTED))
                packed_values.append(value)
        self.writer.add_lines("events", lines)
        if packed_pairs or ERASED_AT_FIELD in document.fields or MOVED_FIELD in document.fields:
            events = b64encode(np.array(packed_pairs, "<i8").tobytes()).decode()
            row = {"person": document.user_digest.hex(), "forgotten": get_erasure_time(document), "events": events}
            if MOVED_FIELD in document.fields:
                row["moved"] = b64encode(document.get(MOVED_FIELD)).decode()
            if not all(map(math.isnan, packed_values)):
                row["values"] = b64encode(np.array(packed_values, "<f8").tobytes()).decode()
            self.writer.add_rows("people", [row | {"user": user} if user and packed_pairs else row])

    def add_baskets(self, basket_records: dict[bytes, bytes]) -> Steps[None]:
        """Export one batch of a scan, which may return a basket more than once."""
        new_baskets = {
            basket_id: baskets.unpack_basket(record)
            for basket_id, record in basket_records.items()
            if basket_id not in self.basket_ids
        }
        self.basket_ids.update(new_baskets)
        yield from self._add_missing_records(key for keys in new_baskets.values() for key in keys)
        for basket_id, keys in new_baskets.items():
            basket_json = to_json(basket_id.decode())
            items = filter(None, map(self.item_ids.get, keys))
            self.writer.add_lines("baskets", [f'{{"basket":{basket_json},"item":{item}}}\n' for item in items])


def _make_exposure_row(document: VersionedHash) -> Row:
    fields = {field.decode(): b64encode(document.get(field)).decode() for field in sorted(document.list_fields())}
    return {"person": document.user_digest.hex(), "parts": fields}
