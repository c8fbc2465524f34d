"""Moves one user's exposure document into another's."""

from feedloom.engine.feedback import add_recent_impressions
from feedloom.engine.runtime import Runtime
from feedloom.filtering.exposure import merge_exposure_field
from feedloom.storage.documents import (
    EXPOSURE_DOCUMENT,
    IDEMPOTENCY_DOCUMENT,
    VersionedHash,
    read_documents,
    update_documents,
)
from feedloom.storage.events import ERASED_AT_FIELD
from feedloom.storage.feedback import RECENT_IMPRESSIONS_FIELD
from feedloom.storage.feedback_rows import split_pages
from feedloom.storage.keys import UserDigest
from feedloom.storage.pages import RECENT_PAGES_BYTES, RECENT_PAGES_FIELD, get_page_order
from feedloom.storage.steps import Steps


def move_exposure(runtime: Runtime, source: UserDigest, target: UserDigest) -> Steps[None]:
    """Add what `source` was shown to `target`, and clear it. `target` keeps any nominator state that it has."""
    keys = runtime.keys
    (copied,) = yield from read_documents(keys, [source], EXPOSURE_DOCUMENT)
    fields = [field for field in copied.list_fields() if field != ERASED_AT_FIELD]

    def add_fields(document: VersionedHash) -> None:
        for field in fields:
            _merge_field(document, copied, field)
        document.ttl_seconds = runtime.compiled_config.exposure.ttl_seconds

    def delete_fields(document: VersionedHash) -> None:
        for field in fields:
            if document.get(field) == copied.get(field):
                document.put(field, b"")

    def clear_document(document: VersionedHash) -> None:
        for field in document.list_fields():
            document.put(field, b"")

    if fields:
        yield from update_documents(keys, [target], EXPOSURE_DOCUMENT, add_fields)
        yield from update_documents(keys, [source], EXPOSURE_DOCUMENT, delete_fields)
    yield from update_documents(keys, [source], IDEMPOTENCY_DOCUMENT, clear_document)


def _merge_field(target: VersionedHash, source: VersionedHash, field: bytes) -> None:
    """Merge the value of `field` in `source` into `target`."""
    if field == RECENT_IMPRESSIONS_FIELD:
        pairs = source.get_words(field)
        add_recent_impressions(target, pairs[::2].copy(), pairs[1::2].copy())
    elif field == RECENT_PAGES_FIELD:
        pages = dict.fromkeys([*split_pages(target.get(field)), *split_pages(source.get(field))])
        target.put(field, b"".join(sorted(pages, key=get_page_order, reverse=True))[:RECENT_PAGES_BYTES])
    else:
        merge_exposure_field(target, field, source.get(field))
