"""One user's pages and impressions, for `export_user`."""

from typing import Any

from feedloom.engine.attributed_rows import join_feedback
from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.runtime import Runtime
from feedloom.storage.feedback import IMPRESSIONS_FIELD
from feedloom.storage.item_records import get_id
from feedloom.storage.keys import UserDigest, get_partition
from feedloom.storage.pages import get_page_order
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import Steps


def export_feedback(runtime: Runtime, user: UserDigest) -> Steps[dict[str, list[dict[str, Any]]]]:
    """Return the user's `served` items and `impressions`, oldest first. An item that has no record has the id None."""
    yield from flush_pending_pages(runtime)
    (feedback,) = yield from runtime.feedback.read_users([user], with_events=False)
    layouts = yield from runtime.feedback.pages.read_layouts(get_partition(user))
    feedback.pages.sort(key=get_page_order)
    rows = join_feedback(runtime, [feedback], layouts)
    impressions = feedback.document.get_words(IMPRESSIONS_FIELD).reshape(-1, 2).tolist()
    keys = list({*rows.keys.tolist(), *(key for key, _ in impressions)})
    records = yield from runtime.items.read_records(keys)
    item_ids = {key: get_id(record) if record else None for key, record in zip(keys, records, strict=True)}
    served = []
    columns = rows.keys, rows.times_ms, rows.layout_ids, rows.sources, rows.positions
    for key, time_ms, layout_id, source, position in zip(*(column.tolist() for column in columns), strict=True):
        row = {"item": item_ids[key], "time": time_ms / 1000, "position": position}
        if layout := layouts.get(layout_id):
            row |= {"surface": layout.surface, "variant": layout.variant, "source": layout.sources[source]}
        served.append(row)
    return {
        "served": served,
        "impressions": [{"item": item_ids[key], "time": (stamp >> TIME_SHIFT) / 1000} for key, stamp in impressions],
    }
