"""Reads and writes a Predictor's neighbour lists.

A list is one hash field of packed (item number, score) entries. A list of `CHUNK_BYTES` or more continues in further
fields, and ends at its first chunk that is not full.
"""

from itertools import pairwise

import numpy as np

from feedloom.predictor.id_store import MAX_FIELDS_PER_COMMAND, ItemIdStore, encode_numbers
from feedloom.predictor.lease import WriteLease
from feedloom.predictor.set_store import read_members
from feedloom.predictor.types import ITEM_NUMBER_DTYPE, ItemNumbers
from feedloom.similarity.types import NeighbourLists, Similarities
from feedloom.storage.steps import Script

CHUNK_BYTES = 512 * 1024
MAX_BYTES_PER_SCRIPT = 256 * 1024
MAX_BYTES_PER_READ = 1024 * 1024
MAX_LISTS_PER_WRITE = 500
MAX_LISTS_PER_READ_SCRIPT = 100  # passing more lists through Lua costs more than a second round trip

_ENTRY_DTYPE = np.dtype([("item", ITEM_NUMBER_DTYPE), ("score", "<f4")])
_READ_SET_LISTS = Script("read_set_lists", package="feedloom.predictor")


def read_lists(store: ItemIdStore, items: ItemNumbers) -> NeighbourLists:
    """Return one stored list for each of `items`. An item without one gets an empty list."""
    packed_lists = _read_packed_lists(store, items)
    neighbours, scores = _unpack_entries(packed_lists)
    offsets = np.cumsum([0, *map(len, packed_lists)]) // _ENTRY_DTYPE.itemsize
    return NeighbourLists(offsets=offsets, items=neighbours, scores=scores)


def read_entries(store: ItemIdStore, items: ItemNumbers) -> tuple[ItemNumbers, Similarities]:
    """Return the concatenated neighbours and scores of the lists of `items`."""
    return _unpack_entries(_read_packed_lists(store, items))


def read_set_entries(store: ItemIdStore, matrix: str, set_id: str) -> tuple[ItemNumbers, ItemNumbers, Similarities]:
    """Return a set's members, and the result of `read_entries` for them. A small set takes one round trip."""
    keys = store.keys
    max_list_count = min(MAX_LISTS_PER_READ_SCRIPT, _count_lists_that_fit(store, MAX_BYTES_PER_SCRIPT))
    command = _READ_SET_LISTS([keys.get_members_key(matrix), keys.lists], [set_id, max_list_count])
    if reply := store.send_reads(command)[0]:
        members: ItemNumbers = np.frombuffer(reply[0], ITEM_NUMBER_DTYPE)
        return members, *_unpack_entries(_complete_lists(store, members, reply[1:]))
    members = read_members(store, matrix, [set_id])
    return members, *read_entries(store, members)


def write_lists(lease: WriteLease, items: ItemNumbers, lists: NeighbourLists) -> None:
    """Replace the stored list of each of `items`. Each list is replaced atomically, and an empty one is deleted."""
    lease.raise_max_list_length(int(np.diff(lists.offsets).max(initial=0)))
    entries = np.empty(len(lists.items), _ENTRY_DTYPE)
    entries["item"] = lists.items
    entries["score"] = lists.scores
    packed = entries.tobytes()
    byte_offsets = (lists.offsets * _ENTRY_DTYPE.itemsize).tolist()
    deleted_fields: list[bytes] = []
    fields_and_values: list[bytes] = []
    sent_bytes = 0
    for field, (start, stop) in zip(encode_numbers(items), pairwise(byte_offsets), strict=True):
        if start == stop:
            deleted_fields.append(field)
        elif stop - start < CHUNK_BYTES:
            fields_and_values += (field, packed[start:stop])
        else:
            for chunk_index, chunk_start in enumerate(range(start, stop + 1, CHUNK_BYTES)):
                chunk = packed[chunk_start : min(chunk_start + CHUNK_BYTES, stop)]
                fields_and_values += (_get_chunk_field(field, chunk_index), chunk)
        field_count = len(deleted_fields) + len(fields_and_values) // 2
        if stop - sent_bytes >= MAX_BYTES_PER_SCRIPT or field_count >= MAX_LISTS_PER_WRITE:
            lease.write_fields(deleted_fields, fields_and_values)
            deleted_fields = []
            fields_and_values = []
            sent_bytes = stop
    if deleted_fields or fields_and_values:
        lease.write_fields(deleted_fields, fields_and_values)


def _unpack_entries(packed_lists: list[bytes]) -> tuple[ItemNumbers, Similarities]:
    """Return read-only, strided views of the concatenated neighbours and scores."""
    entries = np.frombuffer(b"".join(packed_lists), _ENTRY_DTYPE)
    return entries["item"], entries["score"]


def _read_packed_lists(store: ItemIdStore, items: ItemNumbers) -> list[bytes]:
    """Return the packed list of each of `items`, reading at most about `MAX_BYTES_PER_READ` per command."""
    batch_size = min(MAX_FIELDS_PER_COMMAND, _count_lists_that_fit(store, MAX_BYTES_PER_READ))
    return _complete_lists(store, items, store.read_fields(store.keys.lists, encode_numbers(items), batch_size))


def _count_lists_that_fit(store: ItemIdStore, max_bytes: int) -> int:
    """Return how many lists of the maximum stored length fit in `max_bytes`, and at least 1."""
    if not store.max_list_length:
        store.refresh_metadata()
    return max(1, max_bytes // (_ENTRY_DTYPE.itemsize * max(1, store.max_list_length)))


def _complete_lists(store: ItemIdStore, items: ItemNumbers, first_chunks: list[bytes | None]) -> list[bytes]:
    """Return the packed list of each of `items`, rereading those whose first chunk is full."""
    packed_lists = [chunk or b"" for chunk in first_chunks]
    if CHUNK_BYTES not in map(len, packed_lists):
        return packed_lists
    return [
        _read_chunked_list(store, field) if len(packed) == CHUNK_BYTES else packed
        for field, packed in zip(encode_numbers(items), packed_lists, strict=True)
    ]


def _read_chunked_list(store: ItemIdStore, field: bytes) -> bytes:
    """Return one packed list. All its chunks come from a single command, so they belong to the same version."""
    chunk_count = 1
    while True:
        chunk_count *= 2
        fields = [_get_chunk_field(field, chunk_index) for chunk_index in range(chunk_count)]
        chunks = store.read_fields(store.keys.lists, fields, batch_size=chunk_count)
        for chunk_index, chunk in enumerate(chunks):
            if len(chunk or b"") < CHUNK_BYTES:
                return b"".join([*chunks[:chunk_index], chunk or b""])


def _get_chunk_field(field: bytes, chunk_index: int) -> bytes:
    """Return the hash field of one chunk of the list at `field`."""
    return b"%s:%d" % (field, chunk_index) if chunk_index else field
