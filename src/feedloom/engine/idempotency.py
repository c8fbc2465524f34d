"""Idempotency records: pages stored by request id, so that a retry returns the same page."""

import json
import struct
from hashlib import blake2b

from feedloom.components.context import Context
from feedloom.engine.page import Entry, Page
from feedloom.filtering.eligibility import ACTED, ELIGIBLE, SHOWN, get_statuses
from feedloom.storage.documents import VersionedHash

TTL_SECONDS = 1800
MAX_STORED_PAGES = 32  # per user
_HEADER = struct.Struct("<dQ")  # the time of serving; the page's sequence number


def find_stored_page(document: VersionedHash, context: Context) -> Page | None:
    """Return the page stored for the request id, without items that have since become ineligible, or None."""
    stored = document.get(_get_field(context))
    if not stored or context.now - (time := _HEADER.unpack_from(stored)[0]) > TTL_SECONDS:
        return None
    entries, cursor, degraded, variant, *versions = json.loads(stored[_HEADER.size :])  # format 1 has no version
    rows = context.catalogue.find(entry[0] for entry in entries)
    entry_statuses = zip(entries, rows.tolist(), get_statuses(context.request_state, rows).tolist(), strict=True)
    entries = [
        Entry(item_id, score, sources, reason, context.catalogue.records[row])
        for (item_id, score, sources, reason), row, status in entry_statuses
        if status in (ELIGIBLE, ACTED) or status >= SHOWN
    ]
    return Page(
        entries=entries,
        cursor=cursor,
        degraded=degraded,
        user=context.user,
        surface=context.request.surface,
        variant=variant,
        time=time,
        peek=False,
        repeated=True,
        config_version=versions[0] if versions else None,
        request_id=context.request.request_id,
        is_variant_forced=context.request.variant is not None,
    )


def store_page(document: VersionedHash, context: Context, page: Page) -> None:
    """Add `page` to the idempotency `document`, and evict expired and surplus pages."""
    headers = {field: _HEADER.unpack_from(document.fields[field]) for field in document.list_fields()}
    latest_first = sorted(headers, key=lambda field: -headers[field][1])
    for i, field in enumerate(latest_first):
        if i >= MAX_STORED_PAGES - 1 or context.now - headers[field][0] > TTL_SECONDS:
            document.put(field, b"")
    entries = [(entry.id, entry.score, entry.sources, entry.reason) for entry in page.entries]
    values = [entries, page.cursor, page.degraded, page.variant, page.config_version]
    body = json.dumps(values, separators=(",", ":")).encode()
    sequence_number = headers[latest_first[0]][1] + 1 if headers else 0
    document.put(_get_field(context), _HEADER.pack(context.now, sequence_number) + body)
    document.ttl_seconds = TTL_SECONDS + 60


def _get_field(context: Context) -> bytes:
    """Return the hash field for the request's surface and request id."""
    request = context.request
    return blake2b(f"{request.surface}:{request.request_id}".encode(), digest_size=12).hexdigest().encode()
