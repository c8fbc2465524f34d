"""The in-memory catalogue: one row for each item, and each group's items in order of creation.

A group is an author, a tag, an attribute value, a geohash cell, or all items. Row and group indices are private
to this process, so a failover or restore cannot make one refer to a different id.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from feedloom.errors import InputError
from feedloom.index.catalogue_arrays import (
    ALL_ITEMS_KEY,
    GROUP_DTYPE,
    ITEM_DTYPE,
    MAX_REPOST_DEPTH,
    CatalogueArrays,
    concatenate_members,
    get_root_keys,
)
from feedloom.index.catalogue_update import assign_record_indices, compute_group_keys, upsert_rows, write_audiences
from feedloom.index.inheritance import LabelResolver, RecordColumns
from feedloom.index.key_index import CapacityError, KeyIndex
from feedloom.index.mapped_records import MappedRecords
from feedloom.index.number_index import NumberIndex
from feedloom.index.posting_update import GROUP_CHANGE_DTYPE
from feedloom.index.postings import GROWTH_FACTOR, MIN_SPARE_ENTRIES, allocate_lists
from feedloom.index.text_signatures import NO_SIGNATURES
from feedloom.index.validation import check_range, parse_ids, parse_indices
from feedloom.index.word_index import WordIndex
from feedloom.kernels.arrays import allocate_aligned, unpack_int64
from feedloom.kernels.types import NO_KEYS, Groups, Indices, Keys, Records, Rows
from feedloom.records import MAX_ID_LENGTH, Item
from feedloom.storage.item_records import (
    AUDIENCE,
    CREATED_SLICE,
    NOBODY,
    SUSPENDED,
    ItemRecord,
    get_flags,
    get_ids,
    get_key,
)
from feedloom.storage.keys import hash_author_ids, hash_item_ids
from feedloom.storage.labels import hash_tag
lazy from feedloom.index.embeddings import EmbeddingTable, update_table

_LOAD_BATCH_SIZE = 8192  # records; a kernel holds the GIL, and requests run between batches
_MIN_SPARE_ROWS = 1024
_MIN_SPARE_GROUPS = 4096
_MAX_SPARE_USAGE = 0.75  # the fraction of an array's spare capacity above which it is nearly full
_MAX_TAG_LENGTH = 8 * MAX_ID_LENGTH  # bounds the size of hash_tag's cache, and exceeds every stored tag's folded length


class Catalogue:
    """The arrays are never reallocated, and kernels hold the GIL while they write, so requests read without a lock."""

    def __init__(self, records: Sequence[bytes], precisions: range, initial_keys: Keys = NO_KEYS) -> None:
        """Index the packed `records`, with a geohash cell for each of `precisions`.

        The item keys in `initial_keys` get the first rows, in order, whether or not they have records.
        """
        self.precisions = precisions
        self.has_added_items = False  # whether add_items was ever called on the namespace
        self.has_reposts = False
        self.word_index: WordIndex | None = None  # None until `load_word_index`
        self.embeddings: EmbeddingTable | None = None  # None until an item has one
        # By artifact name: called with this catalogue and the rows of changed records. Each is idempotent, and may
        # raise CapacityError. None may reference the catalogue, or only a full garbage collection would free it.
        self.observers: dict[str, Callable[[Catalogue, Rows], None]] = {}
        self.text_signatures = NO_SIGNATURES  # by row, or empty while no item has text; the text index maintains them
        item_records, audience_records = _partition_records(records)
        item_records = _sort_by_creation(item_records)  # so that each batch only appends to the posting lists
        self._audience_records = {get_key(record): record for record in audience_records}
        columns = LabelResolver(item_records, lambda _: b"", MAX_REPOST_DEPTH).build_columns()
        self._allocate_rows(columns.headers, initial_keys)
        self._allocate_groups(columns)
        self.arrays = CatalogueArrays(
            items=self.items,
            group_lists=self.group_lists,
            postings=self.postings,
            memberships=self.memberships,
            row_table=self.row_index.table,
            group_table=self.group_index.table,
            group_keys=self.group_index.keys,
        )
        for indices, batch in columns.split_batches(_LOAD_BATCH_SIZE):
            self._upsert_records(item_records[indices], batch)
        self._set_audiences(self._audience_records.values())
        capacities = len(self.items), len(self.group_lists), len(self.memberships), len(self.postings)
        self._usage_limits = [
            used + (capacity - used) * _MAX_SPARE_USAGE
            for used, capacity in zip(self._get_usage(), capacities, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Return what a snapshot stores. Artifacts attach their observers again."""
        return vars(self) | {"observers": {}, "word_index": None}

    @property
    def is_mapped(self) -> bool:
        """Whether the arrays and records are those of a snapshot."""
        return isinstance(self.records, MappedRecords)

    def is_nearly_full(self) -> bool:
        """Return whether an array has used most of its spare capacity, so that CapacityError is to be expected."""
        return any(map(operator.gt, self._get_usage(), self._usage_limits, strict=True))

    def list_audience_records(self) -> list[bytes]:
        return list(self._audience_records.values())

    def apply_changes(self, changes: Sequence[bytes]) -> None:
        """Apply changed records, given oldest first. Raises CapacityError."""
        item_records, audience_records = _partition_records(changes)
        self._audience_records.update((get_key(record), record) for record in audience_records)
        item_records = _deduplicate_records([*self._find_reposts(item_records), *item_records])
        columns = LabelResolver(item_records, self._get_record_by_key, MAX_REPOST_DEPTH).build_columns()
        # Requests read between these calls and after a CapacityError, so restrictions are added first and lifted last.
        self._set_audiences(audience_records, restrict_only=True)
        rows = self._upsert_records(item_records, columns)
        self._set_audiences(audience_records)
        for update_rows in self.observers.values():
            update_rows(self, rows)

    def copy_with_capacity(self, changes: Sequence[bytes], extra_keys: Keys) -> Catalogue:
        """Return a larger copy with the same row indices, `changes` applied, and a row for each of `extra_keys`."""
        item_records, audience_records = _partition_records(changes)
        item_records = _deduplicate_records([*filter(None, self.records), *item_records])
        new_keys = np.unique(extra_keys[self.row_index.find(extra_keys) < 0])
        initial_keys = np.concatenate([self.row_index.keys[: len(self.row_index)], new_keys])
        records = [*item_records, *self._audience_records.values(), *audience_records]
        catalogue = Catalogue(records, self.precisions, initial_keys)
        if self.word_index is not None:
            catalogue.load_word_index()
        return catalogue

    def load_word_index(self) -> WordIndex:
        """Return the complete index for muted words. The first call tokenizes every item."""
        if self.word_index is None:
            new_index = WordIndex(self.records)
            self.word_index = self.word_index or new_index  # another thread may have created one meanwhile
        self.word_index.index_all_rows()
        return self.word_index

    def find(self, ids: Iterable[str]) -> Rows:
        """Return the row of each item id, or -1."""
        return self.row_index.find(hash_item_ids(parse_ids(ids, "ids")))

    def authors(self, ids: Iterable[str]) -> Groups:
        """Return the group of each author id, or -1."""
        return self.group_index.find(hash_author_ids(parse_ids(ids, "ids")))

    def is_suspended(self, author_key: int) -> bool:
        """Return whether the author is suspended. In the arrays, such an author has the audience NOBODY."""
        record = self._audience_records.get(author_key)
        return record is not None and bool(get_flags(record) & SUSPENDED)

    def tags(self, tags: Iterable[str]) -> Groups:
        """Return the group of each tag, in any case, or -1."""
        keys = [hash_tag(tag[:_MAX_TAG_LENGTH]) for tag in parse_ids(tags, "tags")]
        return self.group_index.find(np.array(keys, np.int64))

    def ids(self, rows: Rows) -> list[str]:
        """Return the item id of each row."""
        return get_ids(self._get_records(rows, "rows"))

    def item(self, row: int) -> Item:
        """Return the item at `row`. Its `attributes` is never None, and a repost has the labels that it inherits."""
        record = ItemRecord.unpack(self._get_records([row], "row")[0])
        if record.original is not None:
            LabelResolver([], self._get_record_by_key, MAX_REPOST_DEPTH).inherit_labels(record)
        item = record.to_item()
        item.attributes = record.attributes
        return item

    def get_exposure_keys(self, rows: Rows) -> Keys:
        """Return each row's item key, or for a repost the key of its root item."""
        rows = parse_indices(rows, "rows")
        check_range(rows, "rows", -1, len(self.items))
        return get_root_keys(self.items, rows)

    def get_members(self, groups: Groups) -> Rows:
        """Return the rows in `groups`, eligible or not. A repeated group is read once."""
        distinct_groups = dict.fromkeys(parse_indices(groups, "groups").tolist())
        return concatenate_members(self.group_lists, self.postings, np.fromiter(distinct_groups, np.int32))

    def list_labels(self, rows: Rows) -> tuple[Groups, Indices]:
        """Return the groups of the tags and attribute values of `rows`, and for each its index in `rows`."""
        items = self.items[rows]
        counts = items["label_count"]
        indices = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
        shifts = items["membership_offset"] - (np.cumsum(counts, dtype=np.int64) - counts)
        return self.memberships[np.arange(len(indices)) + shifts[indices]], indices

    def _get_usage(self) -> list[int]:
        """Return the used length of `items`, `group_lists`, `memberships` and `postings`."""
        return [len(self.row_index), len(self.group_index), *self._allocated_counts.tolist()]

    def _allocate_rows(self, headers: Records, initial_keys: Keys) -> None:
        """Create the row index and the arrays that have one entry per row."""
        original_keys = headers["original"][headers["original"] != 0]
        sorted_keys = np.sort(np.concatenate([initial_keys, headers["key"], original_keys]))
        distinct_count = 1 + np.count_nonzero(np.diff(sorted_keys))
        capacity = int(distinct_count * GROWTH_FACTOR) + _MIN_SPARE_ROWS
        self.row_index = KeyIndex(initial_keys, capacity - len(initial_keys))
        # An author's items are read together, so they get adjacent rows.
        self.row_index.add(headers["key"][np.lexsort((headers["created"], headers["author"]))])
        self.items = allocate_aligned(capacity, ITEM_DTYPE)
        self.items["author"] = -1
        self.items["original"] = -1
        self.items["expires"] = math.nan  # with 0, an original that has no record would make its reposts expire
        self.records: list[bytes] | MappedRecords = [b""] * capacity
        self.is_reposted = np.zeros(capacity, bool)

    def _allocate_groups(self, columns: RecordColumns) -> None:
        """Create the group index, empty posting lists with capacity for the records, and `memberships`."""
        headers, labels, numbers = columns
        group_keys, _ = compute_group_keys(headers, labels, self.precisions.start, self.precisions.stop)
        distinct_keys, member_counts = np.unique(group_keys, return_counts=True)
        spare_capacity = int(len(distinct_keys) * GROWTH_FACTOR) + len(self._audience_records) + _MIN_SPARE_GROUPS
        spare_capacity += len(numbers) // 2  # repricing replaces many groups at once
        self.group_index = KeyIndex(np.array([ALL_ITEMS_KEY]), spare_capacity)
        self.group_lists = allocate_aligned(len(self.group_index.keys), GROUP_DTYPE)
        self.number_index = NumberIndex(len(self.group_lists))
        self._group_changes = np.zeros(len(self.group_lists), GROUP_CHANGE_DTYPE)
        # A range of values is read together, so its groups and their lists are adjacent.
        self.group_index.add(numbers["label"][np.lexsort((numbers["value"], numbers["attribute"]))])
        groups = self.group_index.add(distinct_keys)
        order = np.argsort(groups, kind="stable")
        allocated_postings, postings_length = allocate_lists(self.group_lists, groups[order], member_counts[order])
        self.postings = allocate_aligned(postings_length, np.int32)
        self.memberships = np.zeros(int(len(group_keys) * GROWTH_FACTOR) + MIN_SPARE_ENTRIES, np.int32)
        self._allocated_counts = np.array([0, allocated_postings], np.int64)  # of `memberships` and `postings`

    def _get_records(self, rows: Any, name: str) -> list[bytes]:
        """Return the packed record of each row. Raises InputError for a row that has none, such as -1."""
        row_list = parse_indices(rows, name).tolist()
        row_count = len(self.records)
        records = [self.records[row] if 0 <= row < row_count else b"" for row in row_list]
        if not all(records):
            raise InputError(f"{name}: the catalogue has no item at row {row_list[records.index(b'')]}")
        return records

    def _get_record_by_key(self, key: int) -> bytes:
        row = self.row_index.find(np.array([key], np.int64))[0]
        return self.records[row] if row >= 0 else b""

    def _find_reposts(self, records: Sequence[bytes]) -> list[bytes]:
        """Return the records of the direct and indirect reposts of `records`, which inherit their labels."""
        if not self.has_reposts:
            return []
        rows = self.row_index.find(np.array([get_key(record) for record in records], np.int64))
        rows = rows[rows >= 0]
        repost_rows: set[int] = set()
        for _ in range(MAX_REPOST_DEPTH):
            original_rows = rows[self.is_reposted[rows]]
            if not len(original_rows):
                break
            is_repost = np.isin(self.items["original"][: len(self.row_index)], original_rows)
            rows = np.array(list(set(np.flatnonzero(is_repost).tolist()) - repost_rows), np.int32)
            repost_rows.update(rows.tolist())
        return [self.records[row] for row in repost_rows]

    def _upsert_records(self, records: Sequence[bytes], columns: RecordColumns) -> Rows:
        """Store item `records`, which were unpacked to `columns`. Returns their rows. Raises CapacityError."""
        headers, labels, numbers = columns
        precisions = self.precisions
        indices = assign_record_indices(
            self.row_index.arrays,
            self.group_index.arrays,
            self.is_reposted,
            headers,
            labels,
            precisions.start,
            precisions.stop,
        )
        if not indices.is_complete:
            raise CapacityError
        if len(numbers):
            self.number_index.add_groups(self.group_index.find(numbers["label"].copy()), numbers)
        for row, record in zip(indices.rows.tolist(), records, strict=True):
            self.records[row] = record
        if self.word_index is not None:
            self.word_index.update_rows(indices.rows)
        self.has_added_items |= indices.has_added_items
        self.has_reposts |= indices.has_reposts
        if not upsert_rows(
            self.arrays,
            self._allocated_counts,
            self._group_changes,
            headers,
            indices.rows,
            indices.groups,
            indices.group_offsets,
        ):
            raise CapacityError
        if indices.has_embeddings or self.embeddings is not None:
            self.embeddings = update_table(self.embeddings, self.items, indices.rows, records)
        return indices.rows

    def _set_audiences(self, records: Collection[bytes], restrict_only: bool = False) -> None:
        """Apply audience `records`. With `restrict_only`, each author also keeps their current restrictions."""
        if not records:
            return
        flags_by_author = {get_key(record): get_flags(record) & ~AUDIENCE for record in records}
        authors = self.group_index.add(np.array(list(flags_by_author), np.int64))
        flags = np.array(list(flags_by_author.values()), np.int32)
        flags[flags & SUSPENDED != 0] = NOBODY
        if restrict_only:
            flags |= self.group_lists["audience"][authors]
        write_audiences(self.arrays, authors, flags)


def _partition_records(records: Sequence[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Return the item records and the audience records."""
    item_records = []
    audience_records = []
    for record in records:
        if get_flags(record) & AUDIENCE:
            audience_records.append(record)
        else:
            item_records.append(record)
    return item_records, audience_records


def _sort_by_creation(records: list[bytes]) -> list[bytes]:
    """Return `records` in the order of posting lists."""
    keys = unpack_int64(b"".join([record[:8] for record in records]))
    times = np.frombuffer(b"".join([record[CREATED_SLICE] for record in records]), "<f8")
    return [records[index] for index in np.lexsort((keys, times)).tolist()]


def _deduplicate_records(records: Sequence[bytes]) -> list[bytes]:
    """Return the last record for each key, which is a record's first 8 bytes."""
    return list({record[:8]: record for record in records}.values())
