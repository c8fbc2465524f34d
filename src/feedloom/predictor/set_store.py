"""Stores a Predictor's source data: the items of each set, and the sets of each item.

`lua/change_pairs.lua` splits a long row into a trie of chunks. Readers descend that trie, so despite concurrent writes
they find every entry that is not itself added or removed during the read.
"""

from collections.abc import Iterable
from itertools import batched, chain
from typing import Literal, NamedTuple

import numpy as np

from feedloom.predictor.id_store import NUMBER_BYTES, ItemIdStore, decode_number, encode_numbers
from feedloom.predictor.keyspace import STORAGE_FORMAT
from feedloom.predictor.types import ITEM_NUMBER_DTYPE, ItemNumbers, SetMembers
from feedloom.similarity.types import Degrees
from feedloom.storage.steps import Script, parse_map_reply

type Action = Literal["add", "remove", "register"]

MAX_PAIRS_PER_SCRIPT = 128
REMOVALS_BATCH_SIZE = 1000

_CHANGE_PAIRS = Script("change_pairs", package="feedloom.predictor")
_SPLIT_MARKER = b"+"
_CHILD_SUFFIXES = [b"\xff%x" % digit for digit in range(16)]  # the bytes FF and FE never occur in UTF-8


class Removal(NamedTuple):
    """A removed pair that the stored lists do not reflect yet."""

    item: int
    matrix: str
    set_id: str


def change_pairs(store: ItemIdStore, action: Action, matrix: str, pairs: Iterable[tuple[str, str]]) -> None:
    """Add or remove (set id, item id) `pairs`, in atomic batches. "register" only records the item ids."""
    keys = store.keys
    matrix_keys = keys.list_matrix_keys(matrix)
    script_keys = [keys.catalogue, keys.numbers, keys.items, keys.matrices, keys.removals, *matrix_keys]
    for batch in batched(chain.from_iterable(pairs), 2 * MAX_PAIRS_PER_SCRIPT):
        (stored_format,) = store.executor.send([_CHANGE_PAIRS(script_keys, [STORAGE_FORMAT, action, matrix, *batch])])
        store.check_format(stored_format)


def remove_from_matrix(store: ItemIdStore, matrix: str, item_id: str) -> None:
    """Remove an item from every set of `matrix`."""
    set_ids = read_containing_sets(store, matrix, store.get_numbers([item_id]))
    change_pairs(store, "remove", matrix, ((set_id, item_id) for set_id in set_ids))


def remove_set(store: ItemIdStore, matrix: str, set_id: str) -> None:
    """Remove every item from one set."""
    change_pairs(store, "remove", matrix, ((set_id, item_id) for item_id in read_member_ids(store, matrix, set_id)))


def remove_item(store: ItemIdStore, item_id: str) -> None:
    """Remove an item from the registered items, and from every stored matrix, whether configured or not."""
    store.refresh_metadata()
    store.executor.send([("SREM", store.keys.items, item_id)])
    for matrix in _read_matrix_names(store):
        remove_from_matrix(store, matrix, item_id)


def delete_all_keys(store: ItemIdStore, matrices: Iterable[str]) -> None:
    """Delete the Predictor's keys with one UNLINK, which is atomic and frees the memory in the background."""
    keys = store.keys
    matrix_keys = [key for matrix in {*matrices, *_read_matrix_names(store)} for key in keys.list_matrix_keys(matrix)]
    store.executor.send([("UNLINK", *keys.list_shared_keys(), *matrix_keys)])


def read_registered_ids(store: ItemIdStore) -> set[str]:
    """Return the id of every item that was added and not deleted."""
    return {item_id.decode() for batch in store.scan_key("SSCAN", store.keys.items) for item_id in batch}


def read_members(store: ItemIdStore, matrix: str, set_ids: Iterable[str]) -> ItemNumbers:
    """Return the concatenated members of `set_ids`."""
    rows = _read_rows(store, store.keys.get_members_key(matrix), [set_id.encode() for set_id in set_ids])
    return np.frombuffer(b"".join(rows), ITEM_NUMBER_DTYPE)


def read_member_ids(store: ItemIdStore, matrix: str, set_id: str) -> list[str]:
    """Return the item ids of one set, in no particular order."""
    return store.get_ids(read_members(store, matrix, [set_id]))


def read_sets(store: ItemIdStore, matrix: str, set_ids: Iterable[str] | None = None) -> SetMembers:
    """Return the sizes and members of `set_ids`, in order, or of every set if it is None."""
    key = store.keys.get_members_key(matrix)
    if set_ids is not None:
        rows = _read_rows(store, key, [set_id.encode() for set_id in set_ids])
    else:
        chunks: dict[bytes, bytes] = {}
        for batch in store.scan_key("HSCAN", key):
            chunks.update(parse_map_reply(batch))
        root_fields = [field for field in chunks if field[-2:-1] != b"\xff"]
        rows = _resolve_splits(store, key, root_fields, [chunks[field] for field in root_fields])
    sizes = np.fromiter(map(len, rows), np.int64, len(rows)) // NUMBER_BYTES
    return SetMembers(sizes=sizes, items=np.frombuffer(b"".join(rows), ITEM_NUMBER_DTYPE))


def read_containing_sets(store: ItemIdStore, matrix: str, items: ItemNumbers) -> list[str]:
    """Return the distinct ids of the sets that contain any of `items`."""
    tokens = b"".join(_read_rows(store, store.keys.get_sets_key(matrix), encode_numbers(items)))
    if not tokens:
        return []
    return [set_id.decode() for set_id in set(tokens[1:-1].split(b"\xfe\xff"))]


def read_degrees(store: ItemIdStore, matrix: str, items: ItemNumbers) -> Degrees:
    """Return the number of sets that contain each of `items`."""
    degrees = store.read_fields(store.keys.get_degrees_key(matrix), encode_numbers(items))
    return np.array([int(degree or 0) for degree in degrees], np.int32)


def read_removals(store: ItemIdStore, count: int) -> list[Removal]:
    """Return the oldest `count` pending removals."""
    removals = []
    for start in range(0, count, REMOVALS_BATCH_SIZE):
        last = min(start + REMOVALS_BATCH_SIZE, count) - 1
        for entry in store.send_reads(("LRANGE", store.keys.removals, start, last))[0]:
            matrix, _, set_id = entry[NUMBER_BYTES:].partition(b"\xff")
            removals.append(Removal(item=decode_number(entry), matrix=matrix.decode(), set_id=set_id.decode()))
    return removals


def _read_matrix_names(store: ItemIdStore) -> list[str]:
    """Return the name of every matrix that was written to."""
    return [name.decode() for name in store.send_reads(("SMEMBERS", store.keys.matrices))[0]]


def _read_rows(store: ItemIdStore, key: str, fields: list[bytes]) -> list[bytes]:
    """Return the complete row of each of `fields`. A missing row is empty."""
    return _resolve_splits(store, key, fields, [chunk or b"" for chunk in store.read_fields(key, fields)])


def _resolve_splits(store: ItemIdStore, key: str, fields: list[bytes], chunks: list[bytes]) -> list[bytes]:
    """Replace each split marker in `chunks`, in place, with its children's concatenated rows. Returns `chunks`."""
    if _SPLIT_MARKER in chunks:
        split_indices = [index for index, chunk in enumerate(chunks) if chunk == _SPLIT_MARKER]
        child_fields = [fields[index] + suffix for index in split_indices for suffix in _CHILD_SUFFIXES]
        child_rows = batched(_read_rows(store, key, child_fields), len(_CHILD_SUFFIXES))
        for index, children in zip(split_indices, child_rows, strict=True):
            chunks[index] = b"".join(children)
    return chunks
