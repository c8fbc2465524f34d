"""`get_item_stats`: each item's served, impression and event counts."""

from dataclasses import dataclass

from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.runtime import Runtime
from feedloom.index.feedback_counts import IMPRESSION_COLUMN, SERVED_COLUMN
from feedloom.storage.events import read_type_names
from feedloom.storage.item_records import ERASED, get_flags
from feedloom.storage.keys import hash_item_ids
from feedloom.storage.steps import Steps


@dataclass(frozen=True, kw_only=True)
class ItemStats:
    served_count: int
    impression_count: int
    event_counts: dict[str, int]  # by type, for the types that it has


def get_item_stats(runtime: Runtime, item_ids: list[str]) -> Steps[list[ItemStats | None]]:
    """Return the current counts of each item, or None if it is erased, or has neither a record nor an impression."""
    yield from flush_pending_pages(runtime)
    replica = runtime.replica
    now = runtime.now()
    view = yield from replica.get_current_view(now)
    keys = hash_item_ids(item_ids)
    feedback = yield from replica.feedback.read_current_counts(view.catalogue, view.manifest.name, now)
    counts = feedback.get_counts(keys).clip(min=0)[:, [SERVED_COLUMN, IMPRESSION_COLUMN]].tolist()
    event_totals = yield from replica.event_totals.read_totals(view.manifest.name, keys.tolist())
    type_names = yield from read_type_names(runtime.keys)
    records = [view.catalogue.records[row] if row >= 0 else b"" for row in view.catalogue.row_index.find(keys).tolist()]
    stats: list[ItemStats | None] = []
    for record, (served_count, impression_count), totals in zip(records, counts, event_totals, strict=True):
        flags = get_flags(record) if record else 0
        if flags & ERASED or not (flags or impression_count):
            stats.append(None)
            continue
        event_counts = dict(sorted((type_names.get(code, str(code)), count) for code, count in totals.items()))
        stats.append(ItemStats(served_count=served_count, impression_count=impression_count, event_counts=event_counts))
    return stats
