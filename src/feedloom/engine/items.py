"""Adding, changing and removing items, and setting an author's audience."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import batched, islice
from typing import Any

from feedloom.engine.embedding_writer import EmbeddingWriter, keep_generated_embedding, open_embedding_writer
from feedloom.engine.runtime import Runtime
from feedloom.engine.spool import is_large, open_spool
from feedloom.errors import InputError, format_value, suggest_name
from feedloom.index.catalogue_arrays import AUDIENCE_MASK
from feedloom.records import (
    MAX_ID_LENGTH,
    MAX_LABELS,
    MAX_TEXT_LENGTH,
    MAX_TIMESTAMP,
    MAX_TITLE_LENGTH,
    Id,
    Item,
    accept_long_integer_ids,
    count_attribute_values,
    parse_attributes,
    parse_id,
    parse_ids,
    parse_iterable,
    parse_number,
    parse_seconds,
    parse_text,
)
from feedloom.storage import item_records
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.embedding_encoding import pack_embedding
from feedloom.storage.item_records import ADDED, AUDIENCE, AUDIENCES, ERASED, REFERENCED, REMOVED, ItemRecord
from feedloom.storage.keys import hash_item_id, hash_user_id, to_key
from feedloom.storage.migration import prepare_read, prepare_write
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps

_BATCH_SIZE = 4096
_EMBEDDING_INPUTS = ("title", "text", "embedding")


def add_items(runtime: Runtime, items: Iterable[Item]) -> Steps[None]:
    """Validate all `items`, then insert or replace their records."""
    if is_large(parse_iterable(items, "items")):
        yield OFFLOAD_TO_THREAD
    now = runtime.now()
    embedding_writer = None
    with open_spool() as spool:
        for batch in batched(enumerate(items), _BATCH_SIZE):
            records = [_parse_item(item, f"items[{i}]", i) for i, item in batch]
            if runtime.compiled_config.embedding_model or any(record.embedding for record in records):
                embedding_writer = embedding_writer or (yield from open_embedding_writer(runtime))
                _complete_embeddings(embedding_writer, batch, records)
            spool.append(b"".join([record.pack() for record in records]))
        yield from prepare_write(runtime.keys)
        if embedding_writer:
            yield from embedding_writer.commit_space()
        for chunk in spool.read_chunks():
            yield from _upsert_records(runtime.items, item_records.split_records(chunk), now)


def update_item(runtime: Runtime, item: Id, fields: Mapping[str, Any]) -> Steps[None]:
    """Replace `fields` in the record of an added item."""
    item_id = parse_id(item, "id")
    field_names = Item.__slots__[1:]
    for field in fields:
        if field not in field_names:
            raise InputError(f"an item has no field {format_value(field)}; {suggest_name(field, field_names)}")
    # Materialize iterators, because a write conflict runs `patch_record` again.
    fields = {
        field: list(islice(value, MAX_LABELS + 1)) if hasattr(value, "__next__") else value
        for field, value in fields.items()
    }

    def patch_record(_: int, old: bytes) -> bytes:
        if not item_records.is_added(old):
            raise InputError(f"there is no item {item_id!r} to update; add it with add_items", "id")
        item_records.check_same_id(old, item_id)
        return _merge_record(old, _patch_fields(ItemRecord.unpack(old), fields, embedding_writer).pack(), 0)

    keys = [hash_item_id(item_id)]
    embedding_writer = None
    yield from prepare_write(runtime.keys)
    stored_records = yield from runtime.items.read_records(keys)
    needs_model = runtime.compiled_config.embedding_model and not fields.keys().isdisjoint(_EMBEDDING_INPUTS)
    if needs_model or fields.get("embedding") is not None:
        embedding_writer = yield from open_embedding_writer(runtime)
        if not embedding_writer.has_stored_space:
            patch_record(0, stored_records[0])  # an invalid call must not create a space
            yield from embedding_writer.commit_space()
    yield from runtime.items.update_records(keys, patch_record, stored_records, is_patch=True)


def get_items(runtime: Runtime, ids: Iterable[Id]) -> Steps[list[Item | None]]:
    item_ids = yield from _parse_stored_ids(runtime, ids)
    yield from prepare_read(runtime.keys)
    records = yield from runtime.items.read_records([hash_item_id(item_id) for item_id in item_ids])
    return [ItemRecord.unpack(record).to_item() if item_records.is_added(record) else None for record in records]


def set_removed(runtime: Runtime, ids: Iterable[Id], removed: bool) -> Steps[None]:
    """Set or clear the REMOVED flag. Removing an unknown id stores a record with only that flag."""
    if is_large(ids):
        yield OFFLOAD_TO_THREAD
    item_ids = list(dict.fromkeys((yield from _parse_stored_ids(runtime, ids))))

    def set_flag(i: int, old: bytes) -> bytes:
        item_records.check_same_id(old, item_ids[i])
        if not old:
            return ItemRecord(item_ids[i], REMOVED).pack() if removed else old
        flags = item_records.get_flags(old)
        return item_records.update_header(old, flags=flags | REMOVED if removed else flags & ~REMOVED)

    yield from prepare_write(runtime.keys)
    yield from runtime.items.update_records([hash_item_id(item_id) for item_id in item_ids], set_flag)


def set_audience(runtime: Runtime, author: Id, audience: str) -> Steps[None]:
    name = parse_id(author, "author")
    if not isinstance(audience, str) or audience not in AUDIENCES:
        raise InputError(f"there is no audience {format_value(audience)}; {suggest_name(audience, AUDIENCES)}")
    yield from prepare_write(runtime.keys)
    yield from update_author_flags(runtime, name, AUDIENCE_MASK, AUDIENCES[audience])


def update_author_flags(runtime: Runtime, author: str, mask: int, flags: int) -> Steps[None]:
    """Replace the bits `mask` of the author's audience record with `flags`. A record with no restriction has no id."""
    key = to_key(hash_user_id(author))

    def replace_flags(_: int, old: bytes) -> bytes:
        new_flags = (item_records.get_flags(old) & ~(AUDIENCE | mask) if old else 0) | flags
        return ItemRecord(author if new_flags else "", AUDIENCE | new_flags).pack(key) if old or new_flags else old

    return CatalogueStore(runtime.keys, audiences=True).update_records([key], replace_flags)


def register_item_ids(store: CatalogueStore, item_ids: list[str], keys: list[int], times: list[float]) -> Steps[None]:
    """Store the ids of items that events or baskets reference.

    Until an item is added, its creation time is the earliest of its `times`, in Unix seconds.
    """
    stored_records = yield from store.read_records(keys)
    for record, item_id in zip(stored_records, item_ids, strict=True):
        item_records.check_same_id(record, item_id)
    if len(set(keys)) < len(keys):
        ids_by_key = dict(zip(keys, item_ids, strict=True))
        for key, item_id in zip(keys, item_ids, strict=True):
            item_records.check_same_id(ItemRecord(ids_by_key[key]).pack(), item_id)

    def register_id(i: int, old: bytes) -> bytes:
        if not old:
            return ItemRecord(item_ids[i], REFERENCED, created=times[i]).pack()
        flags = item_records.get_flags(old)
        if flags & ADDED or (flags & REFERENCED and item_records.get_created(old) <= times[i]):
            return old
        return item_records.update_header(old, flags | REFERENCED, times[i])

    yield from store.update_records(keys, register_id, stored_records)


def _parse_stored_ids(runtime: Runtime, ids: Iterable[Id]) -> Steps[list[str]]:
    """Validate `ids`. An integer id over MAX_ID_LENGTH is valid only if the catalogue already has it."""
    with accept_long_integer_ids():
        item_ids = parse_ids(ids, "ids")
    if long_indices := [i for i, item_id in enumerate(item_ids) if len(item_id) > MAX_ID_LENGTH]:
        records = yield from runtime.items.read_records([hash_item_id(item_ids[i]) for i in long_indices])
        for i, record in zip(long_indices, records, strict=True):
            if not record:
                raise InputError(f"ids[{i}] is longer than {MAX_ID_LENGTH} characters")
    return item_ids


def _complete_embeddings(writer: EmbeddingWriter, batch: Sequence[tuple[int, Item]], records: list[ItemRecord]) -> None:
    """Check the supplied embeddings of `records`, and generate the others. `batch` has each record's index and item."""
    for (i, item), record in zip(batch, records, strict=True):
        try:
            writer.adopt_embedding(record)
        except InputError as error:
            raise error.with_location(f"items[{i}] (id {format_value(item.id)})", i) from None
    writer.generate_embeddings(records)


def _patch_fields(old: ItemRecord, fields: Mapping[str, Any], writer: EmbeddingWriter | None) -> ItemRecord:
    """Return a validated copy of `old` with `fields` replaced. `writer` is None if they cannot need a new embedding."""
    new = _parse_item(replace(replace(old, embedding=b"").to_item(), **fields), "update_item")
    if "embedding" not in fields and old.has_supplied_embedding:
        new.embedding = old.embedding
    elif writer is not None:
        try:
            writer.adopt_embedding(new)
        except InputError as error:
            raise error.with_location(f"update_item (id {format_value(old.id)})") from None
        writer.generate_embeddings([new])
    return new


def _upsert_records(store: CatalogueStore, records: list[bytes], now: float) -> Steps[None]:
    """Merge `records` into the store. Records with equal keys apply in order."""
    versions: dict[int, list[bytes]] = {}
    for record in records:
        versions.setdefault(item_records.get_key(record), []).append(record)
    keys = list(versions)

    def merge_versions(i: int, old: bytes) -> bytes:
        for new in versions[keys[i]]:
            old = _merge_record(old, new, now)
        return old

    yield from store.update_records(keys, merge_versions)


def _merge_record(old: bytes, new: bytes, now: float) -> bytes:
    """Return `new` with the REMOVED flag of `old`, and its creation time and generated embedding if `new` has none."""
    flags = item_records.get_flags(old) if old else 0
    if old:
        item_records.check_same_id(old, item_records.get_id(new))
    if flags & ERASED and flags & REMOVED:  # a retried job must not recreate an erased user's item
        return old
    if old and item_records.get_embedding(old) and not item_records.get_embedding(new):
        record = ItemRecord.unpack(new)
        keep_generated_embedding(ItemRecord.unpack(old), record)  # this process may have no model
        new = record.pack()
    if math.isnan(item_records.get_created(new)):
        new = item_records.update_header(
            new, created=item_records.get_created(old) if item_records.is_added(old) else now
        )
    return item_records.update_header(new, flags=ADDED | REMOVED) if flags & REMOVED else new


def _parse_item(item: Item, location: str, index: int | None = None) -> ItemRecord:
    """Validate `item` and return its record. `location` and `index` identify it in errors."""
    if not isinstance(item, Item):
        raise InputError(f"{location} must be an Item, not {format_value(item)}")
    try:
        record = ItemRecord(parse_id(item.id, "id"), ADDED)
        if item.author is not None:
            record.author = parse_id(item.author, "author")
        if item.created is not None:
            record.created = parse_seconds(item.created, "created", -MAX_TIMESTAMP * 20)
        if item.expires is not None:
            record.expires = parse_seconds(item.expires, "expires")
        if item.lat is not None:
            record.lat = parse_number(item.lat, "lat", -90, 90)
        if item.lon is not None:
            record.lon = parse_number(item.lon, "lon", -180, 180)
        if (item.lat is None) != (item.lon is None):
            raise InputError("lat and lon must be given together")
        if item.quality is not None:
            record.quality = parse_number(item.quality, "quality", 0, 1)
        if item.title is not None:
            record.title = _parse_bounded_text(item.title, "title", MAX_TITLE_LENGTH)
        if item.text is not None:
            record.text = _parse_bounded_text(item.text, "text", MAX_TEXT_LENGTH)
        if item.embedding is not None:
            record.embedding = pack_embedding(item.embedding)
        if item.original is not None:
            record.original = parse_id(item.original, "original")
            if record.original == record.id:
                raise InputError("original is the item itself")
        _parse_labels(item, record)
    except InputError as error:
        raise error.with_location(f"{location} (id {format_value(item.id)})", index) from None
    return record


def _parse_bounded_text(value: object, field: str, max_length: int) -> str:
    text = parse_text(value, field)
    if len(text) > max_length:
        raise InputError(f"{field} is longer than {max_length} characters")
    return text


def _parse_labels(item: Item, record: ItemRecord) -> None:
    """Validate the tags and attributes of `item`, and set them on `record`."""
    label_count = 0
    if item.tags is not None and (type(item.tags) is not tuple or item.tags):
        tags = parse_ids(islice(parse_iterable(item.tags, "tags"), MAX_LABELS + 1), "tags")
        record.tags = list(dict.fromkeys(tags))
        label_count = len(tags)
    if item.attributes is not None:
        record.attributes = parse_attributes(item.attributes, "attributes")
        label_count += count_attribute_values(record.attributes)
    if label_count > MAX_LABELS:
        raise InputError(f"tags and attributes have more than {MAX_LABELS} values together, the limit")
