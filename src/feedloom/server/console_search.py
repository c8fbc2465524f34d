"""The console's searches for items and users. Neither keeps an index, so each scan has a limit that it reports."""

import asyncio
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from feedloom.engine.runtime import Runtime
from feedloom.engine.user_state import has_signals
from feedloom.index.catalogue import Catalogue
from feedloom.index.removed_items import find_authored_rows, list_item_rows
from feedloom.kernels.types import Rows
from feedloom.storage.documents import get_user_set_key
from feedloom.storage.item_records import ERASED, HEADER, ItemRecord, get_flags
from feedloom.storage.keys import PARTITION_COUNT
from feedloom.storage.migration import prepare_read
from feedloom.storage.steps import Steps, gather_steps
from feedloom.storage.users import read_user_ids

MAX_RESULTS = 10
ITEM_SCAN_TIMEOUT_SECONDS = 2.0
MAX_SCANNED_USERS = 20_000
_ITEM_BATCH_SIZE = 512  # rows; the event loop serves other requests between batches
_USER_BATCH_SIZE = 16  # for each partition, in one round trip
# What follows a packed record's header: its id, then the first two JSON text fields, which are its author and title.
_NAME_FIELDS = re.compile(rb'[^\xff]*+\xff\[(?:(?:null|"(?:[^"\\]++|\\.)*+"),?){0,2}')
_UNESCAPED_RUN = re.compile(r'[^\s"\\\x00-\x1f]+')  # characters that JSON stores verbatim


class SearchResult[T](NamedTuple):
    matches: list[T]  # at most MAX_RESULTS
    has_more: bool  # there are further matches
    scanned_count: int | None  # the number of records scanned, if the scan reached its limit before the end


def describe_item(packed: bytes) -> dict[str, str | None]:
    """Return the id, title and author of a packed record."""
    record = ItemRecord.unpack(packed)
    return {"id": record.id, "title": record.title, "author": record.author}


def get_record(catalogue: Catalogue, item_id: str) -> bytes:
    """Return the packed record of `item_id`, or b"" if it is unknown or erased."""
    row = catalogue.find([item_id])[0]
    packed = catalogue.records[row] if row >= 0 else b""
    return packed if packed and not get_flags(packed) & ERASED else b""


async def search_items(catalogue: Catalogue, query: str) -> SearchResult[dict[str, str | None]]:
    """Return the items whose id, author and title together contain each word of `query`, in any case.

    The item with exactly that id comes first, then those of exactly that author, then the others, newest first.
    Removed items follow those that are not.
    """
    deadline = time.monotonic() + ITEM_SCAN_TIMEOUT_SECONDS
    author_rows = find_authored_rows(catalogue, query)[::-1][: MAX_RESULTS + 1]
    exact_records = [get_record(catalogue, query), *(catalogue.records[row] for row in author_rows)]
    matches = {item["id"]: item for item in _select_matches(exact_records, query)}
    rows = list_item_rows(catalogue)
    scanned_count = 0
    while scanned_count < len(rows) and len(matches) <= MAX_RESULTS and time.monotonic() < deadline:
        records = _prefilter_records(catalogue, rows[scanned_count : scanned_count + _ITEM_BATCH_SIZE], query)
        matches |= {item["id"]: item for item in _select_matches(records, query)}
        scanned_count += _ITEM_BATCH_SIZE
        await asyncio.sleep(0)
    return _build_result(list(matches.values()), scanned_count if scanned_count < len(rows) else None)


def search_users(runtime: Runtime, query: str) -> Steps[SearchResult[str]]:
    """Return the ids that contain `query`, in any case, of users with events, follows or interests.

    The user with exactly that id comes first, and is found even if the scan reaches MAX_SCANNED_USERS.
    """
    yield from prepare_read(runtime.keys)
    matches = [query] if query and (yield from has_signals(runtime, query)) else []
    folded_query = query.casefold()
    cursors = {get_user_set_key(runtime.keys, partition): b"0" for partition in range(PARTITION_COUNT)}
    scanned_count = 0
    while cursors and len(matches) <= MAX_RESULTS and scanned_count < MAX_SCANNED_USERS:
        replies = yield [("SSCAN", key, cursor, "COUNT", _USER_BATCH_SIZE) for key, cursor in cursors.items()]
        cursors = {key: cursor for key, (cursor, _) in zip(cursors, replies, strict=True) if int(cursor)}
        user_ids = yield from read_user_ids(runtime.keys, [digest for _, digests in replies for digest in digests])
        scanned_count += len(user_ids)
        candidates = sorted({user for user in user_ids if user and folded_query in user.casefold()} - set(matches))
        while candidates and len(matches) <= MAX_RESULTS:
            batch = candidates[: MAX_RESULTS + 1]
            del candidates[: MAX_RESULTS + 1]
            flags = yield from gather_steps(*[has_signals(runtime, user) for user in batch])
            matches += [user for user, is_known in zip(batch, flags, strict=True) if is_known]
    return _build_result(matches, scanned_count if cursors else None)


def _build_result[T](matches: list[T], scanned_count: int | None) -> SearchResult[T]:
    has_more = len(matches) > MAX_RESULTS
    return SearchResult(
        matches=matches[:MAX_RESULTS], has_more=has_more, scanned_count=None if has_more else scanned_count
    )


def _prefilter_records(catalogue: Catalogue, rows: Rows, query: str) -> list[bytes]:
    """Return a superset of the records at `rows` that match `query`, without parsing their JSON."""
    records = list(map(catalogue.records.__getitem__, rows.tolist()))
    start = HEADER.itemsize
    names = [match[0] if (match := _NAME_FIELDS.match(packed, start)) else b"" for packed in records]
    fragments = _UNESCAPED_RUN.findall(query.casefold())

    def has_fragments(encoded: bytes) -> bool:
        return all(map(encoded.decode(errors="ignore").casefold().__contains__, fragments))

    if not has_fragments(b"\n".join(names).replace(b"\xff", b"\n")):
        return []
    return [packed for packed, name in zip(records, names, strict=True) if has_fragments(name)]


def _select_matches(records: Iterable[bytes], query: str) -> list[dict[str, str | None]]:
    """Return the descriptions of the first `MAX_RESULTS + 1` of `records` that match `query`."""
    words = query.casefold().split()
    matches = []
    for packed in records:
        if packed and not get_flags(packed) & ERASED:
            item = describe_item(packed)
            text = " ".join(filter(None, item.values())).casefold()
            if all(word in text for word in words):
                matches.append(item)
                if len(matches) > MAX_RESULTS:
                    break
    return matches
