"""Merging updates of many items' attributes."""

from collections.abc import Iterable, Mapping

from feedloom.engine.runtime import Runtime
from feedloom.engine.spool import is_large
from feedloom.errors import InputError, format_value
from feedloom.records import MAX_LABELS, Attribute, Id, count_attribute_values, parse_attribute, parse_id
from feedloom.storage import item_records
from feedloom.storage.item_records import ItemRecord
from feedloom.storage.keys import hash_item_id
from feedloom.storage.migration import prepare_write
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps

type AttributeUpdates = Mapping[Id, Mapping[str, Attribute | Iterable[Attribute] | None]]
type _Patch = dict[str, Attribute | list[Attribute] | None]  # None deletes the attribute


def update_attributes(runtime: Runtime, updates: AttributeUpdates) -> Steps[None]:
    """Check every patch of `updates` against its stored item, then merge each into its item atomically."""
    if not isinstance(updates, Mapping):
        raise InputError(f"updates must be a mapping of item id to attributes, not {format_value(updates)}")
    if is_large(updates):
        yield OFFLOAD_TO_THREAD
    patches: dict[str, _Patch] = {}
    for item, attributes in updates.items():
        item_id = parse_id(item, "updates: an item id")
        patches.setdefault(item_id, {}).update(_parse_patch(attributes, f"updates[{format_value(item)}]"))
    item_ids = list(patches)
    keys = [hash_item_id(item_id) for item_id in item_ids]
    yield from prepare_write(runtime.keys)

    stored_records = yield from runtime.items.read_records(keys)
    new_records = [
        _patch_record(record, item_id, patches[item_id])
        for item_id, record in zip(item_ids, stored_records, strict=True)
    ]

    def get_new_record(i: int, old: bytes) -> bytes:
        if old == stored_records[i]:
            return new_records[i]
        return _patch_record(old, item_ids[i], patches[item_ids[i]]) if item_records.is_added(old) else old

    yield from runtime.items.update_records(keys, get_new_record, stored_records, is_patch=True)


def _parse_patch(attributes: object, field: str) -> _Patch:
    if not isinstance(attributes, Mapping):
        raise InputError(f"{field} must be a mapping of attribute name to value, not {format_value(attributes)}")
    if len(attributes) > 2 * MAX_LABELS:
        raise InputError(f"{field} has more than {2 * MAX_LABELS} entries, the limit")
    return {
        parse_id(name, f"{field}: a name"): None if value is None else parse_attribute(value, f"{field}[{name!r}]")
        for name, value in attributes.items()
    }


def _patch_record(packed: bytes, item_id: str, patch: _Patch) -> bytes:
    if not item_records.is_added(packed):
        raise InputError(f"there is no item {item_id!r} to update; add it with add_items", "id")
    item_records.check_same_id(packed, item_id)
    record = ItemRecord.unpack(packed)
    record.attributes = {name: value for name, value in (record.attributes | patch).items() if value is not None}
    if len(record.tags) + count_attribute_values(record.attributes) > MAX_LABELS:
        raise InputError(f"updates[{item_id!r}]: the item would have more than {MAX_LABELS} tags and attribute values")
    return record.pack()
