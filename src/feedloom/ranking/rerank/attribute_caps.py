"""The caps of `max_per_attribute`, by group.

A group's key is a hash of an attribute's name and value, so only an item's record says which attribute a group belongs
to. A cap matters only for the groups that are on a page, so the records of those items are decoded on demand, once.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT32_ARRAY, Groups, Records, Rows
from feedloom.ranking.rerank.settings import NO_CAP
from feedloom.storage.labels import hash_attribute_values

GroupCaps = NDArray[np.int32]  # by group: the cap, NO_CAP, or UNRESOLVED
UNRESOLVED = 0

_caps_by_catalogue: WeakKeyDictionary[Catalogue, dict[frozenset[tuple[str, int]], GroupCaps]] = WeakKeyDictionary()


def get_group_caps(catalogue: Catalogue, caps_by_name: Mapping[str, int]) -> GroupCaps:
    """Return the array that all requests with these caps share."""
    arrays = _caps_by_catalogue.setdefault(catalogue, {})
    key = frozenset(caps_by_name.items())
    if key not in arrays:
        arrays[key] = np.full(len(catalogue.group_lists), UNRESOLVED, np.int32)
    return arrays[key]


def resolve_group_caps(catalogue: Catalogue, caps_by_name: Mapping[str, int], caps: GroupCaps, rows: Rows) -> None:
    """Fill `caps` for the attribute values of `rows`."""
    for row in find_unresolved_rows(catalogue.items, catalogue.memberships, caps, rows).tolist():
        attributes: Mapping[str, Any] = catalogue.item(row).attributes or {}
        for name, values in attributes.items():
            keys = hash_attribute_values(name, values if isinstance(values, list) else [values])
            for group in catalogue.group_index.find(np.array(keys, np.int64)).tolist():
                if group >= 0:
                    caps[group] = caps_by_name.get(name, NO_CAP)


@compile_kernel(ITEM_ARRAY, INT32_ARRAY, INT32_ARRAY, INT32_ARRAY, checked=False)
def find_unresolved_rows(items: Records, memberships: Groups, caps: GroupCaps, rows: Rows) -> Rows:
    """Return those of `rows` that have an attribute value whose cap is UNRESOLVED."""
    unresolved_rows = np.empty(len(rows), np.int32)
    count = 0
    for row in rows:
        item = items[row]
        for offset in range(item.membership_offset + item.tag_count, item.membership_offset + item.label_count):
            if caps[memberships[offset]] == UNRESOLVED:
                unresolved_rows[count] = row
                count += 1
                break
    return unresolved_rows[:count]
