"""Exports and restores pages, impressions and item totals. Engagements are derived again from them and the events."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, chain

from feedloom.engine.feedback import update_feedback
from feedloom.engine.page_records import flush_pending_pages
from feedloom.engine.runtime import Runtime
from feedloom.kernels.arrays import unpack_int64
from feedloom.operations.archive import ArchiveWriter, Row
from feedloom.storage.documents import FEEDBACK_DOCUMENT, READ_BATCH_SIZE
from feedloom.storage.executor import RedisExecutor
from feedloom.storage.feedback import IMPRESSIONS_FIELD, UserFeedback
from feedloom.storage.feedback_rows import FlatPairs, RowTable, unpack_blocks
from feedloom.storage.inspection import scan_users
from feedloom.storage.item_totals import ItemTotals, ItemTotalStore
from feedloom.storage.keys import UserDigest, get_partition
from feedloom.storage.pages import PAGES, PageLayout, get_layout_id
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import Steps

_PAGE_BATCH_SIZE = 1024


def export_feedback(executor: RedisExecutor, runtime: Runtime, writer: ArchiveWriter) -> None:
    """Write the kinds "feedback" and "item_totals"."""
    executor.run(flush_pending_pages(runtime))
    store = runtime.feedback
    # Scan the keyspace instead of reading the sets of feedback users, which may have been evicted.
    users_by_partition: defaultdict[int, set[UserDigest]] = defaultdict(set)
    for kind in (FEEDBACK_DOCUMENT, PAGES):
        for user in chain.from_iterable(scan_users(executor, runtime.keys, kind)):
            users_by_partition[get_partition(user)].add(user)
    for partition, users in sorted(users_by_partition.items()):
        for batch in batched(sorted(users), READ_BATCH_SIZE):
            user_feedback = executor.run(store.read_users(batch, with_events=False))
            layouts = executor.run(store.pages.read_layouts(partition))  # after the pages, so that none is missing
            rows = [_make_feedback_row(feedback, layouts) for feedback in user_feedback]
            writer.add_rows("feedback", [row for row in rows if row["pages"] or row["impressions"]])
    # Last, because a concurrent build stores totals before it deletes their rows.
    totals = executor.run(ItemTotalStore(runtime.keys).load_totals())
    writer.add_rows("item_totals", [{"key": str(key), **counts._asdict()} for key, counts in sorted(totals.items())])


def restore_feedback(runtime: Runtime, rows: Sequence[Row]) -> Steps[None]:
    """Restore rows of the kind "feedback". Pages and impressions that are stored already are not counted again."""
    ttl_seconds = runtime.compiled_config.feedback_ttl_seconds
    commands = []
    impressions = {}
    for row in rows:
        user = bytes.fromhex(row["person"])
        impressions[user] = unpack_int64(b64decode(row["impressions"]))
        for group in row["pages"]:
            layout = PageLayout.from_values(group["layout"]).encode()
            for block in group["blocks"]:
                commands.append(runtime.feedback.pages.make_add_command(user, b64decode(block), layout, ttl_seconds))
    for batch in batched(commands, _PAGE_BATCH_SIZE):
        yield list(batch)
    yield from update_feedback(runtime, list(impressions), impressions)


def unpack_feedback_row(row: Row) -> tuple[RowTable, dict[int, PageLayout], FlatPairs]:
    """Return a user's served rows in time order, their layouts by id, and the user's impressions."""
    blocks: list[bytes] = []
    layouts = {}
    for group in row["pages"]:
        blocks += map(b64decode, group["blocks"])
        layouts[get_layout_id(blocks[-1])] = PageLayout.from_values(group["layout"])
    served, _ = unpack_blocks(unpack_int64(b"".join(blocks)))
    order = (served[:, 1] >> TIME_SHIFT).argsort(kind="stable")
    return served[order], layouts, unpack_int64(b64decode(row["impressions"]))


def restore_item_totals(runtime: Runtime, rows: Sequence[Row]) -> Steps[None]:
    totals = {int(row["key"]): ItemTotals(*(row[name] for name in ItemTotals._fields)) for row in rows}
    return ItemTotalStore(runtime.keys).raise_totals(totals)


def _make_feedback_row(feedback: UserFeedback, layouts: dict[int, PageLayout]) -> Row:
    blocks_by_layout: dict[PageLayout, list[str]] = {}
    for block in feedback.pages:
        if layout := layouts.get(get_layout_id(block)):
            blocks_by_layout.setdefault(layout, []).append(b64encode(block).decode())
    return {
        "person": feedback.document.user_digest.hex(),
        "pages": [{"layout": layout, "blocks": blocks} for layout, blocks in blocks_by_layout.items()],
        "impressions": b64encode(feedback.document.get(IMPRESSIONS_FIELD)).decode(),
    }
