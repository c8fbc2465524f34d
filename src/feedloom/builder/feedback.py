"""The build's feedback step: recounts feedback rows and events, and folds expired rows into the item totals."""

import math

import numpy as np

from feedloom.builder.dataset import ItemTable
from feedloom.builder.event_scan import group_by_size
from feedloom.builder.executor import BuildExecutor
from feedloom.builder.feedback_scan import (
    FEEDBACK_ROWS,
    CodeSums,
    FeedbackPlan,
    FeedbackScan,
    count_feedback,
    delete_expired_rows,
    get_logs,
)
from feedloom.builder.settings import BuildContext
from feedloom.builder.spill import ArrayRef
from feedloom.index.event_totals import EVENT_TOTAL_ARRAYS
from feedloom.index.feedback_counts import (
    COLUMN_COUNT,
    FEEDBACK_ARRAYS,
    IMPRESSION_COLUMN,
    SERVED_COLUMN,
    compute_examination_weights,
    count_items,
    count_slots,
    merge_counts,
)
from feedloom.kernels.types import NO_KEYS, Words
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.change_log import START_POSITION, get_sequence_number
from feedloom.storage.feedback import FeedbackStore
from feedloom.storage.item_totals import ItemTotals, ItemTotalStore
from feedloom.storage.keys import PARTITION_COUNT
from feedloom.storage.steps import Steps, gather_steps


class FeedbackBuilder:
    """Call `begin` before any user is read, `add_scan` for each partition, `write_arrays`, and then `trim_logs`."""

    def __init__(self, context: BuildContext, executor: BuildExecutor) -> None:
        self._context = context
        self._executor = executor
        self._total_store = ItemTotalStore(context.keys)
        partition_logs = [get_logs(context.keys, partition) for partition in range(PARTITION_COUNT)]
        self._logs = {name: [logs[name] for logs in partition_logs] for name in partition_logs[0]}
        self.log_offsets: dict[str, list[str]] = {}  # for the manifest
        self._event_sums = CodeSums()
        self._cutoff_ms = -1  # rows up to this time have expired
        self._stored_totals: dict[int, ItemTotals] = {}
        self._segments: list[ArrayRef] = []
        self._expiring_users: list[ArrayRef] = []

    def begin(self, now: float) -> Steps[FeedbackPlan]:
        replies = yield [("MGET", *(log.head for log in logs)) for logs in self._logs.values()]
        for name, heads in zip(self._logs, replies, strict=True):
            self.log_offsets[name] = [(head or START_POSITION).decode() for head in heads]
        retention_seconds = self._context.config.retention.get_feedback_seconds()
        if not self._context.is_configured:  # the default must not delete what the application retains
            retention_seconds = (
                yield from FeedbackStore(self._context.keys).pages.read_retention()
            ) or retention_seconds
        self._cutoff_ms = math.floor((now - retention_seconds) * 1000)
        self._stored_totals = yield from self._total_store.load_totals()
        return FeedbackPlan(self._cutoff_ms, {name: tuple(offsets) for name, offsets in self.log_offsets.items()})

    def add_scan(self, partition: int, scan: FeedbackScan) -> None:
        for name, offset in scan.log_offsets.items():
            self.log_offsets[name][partition] = offset
        self._event_sums.add_sums(scan.event_sums)
        self._segments += scan.segments
        if scan.expiring_users.shape[0]:
            self._expiring_users.append(scan.expiring_users)

    def write_arrays(self, table: ItemTable) -> Steps[None]:
        """Store the totals, delete the expired rows that they include, and write the generation's counts."""
        writer = self._executor.context.writer
        feedback_sums, new_totals = yield from self._count_rows(table)
        totals = self._stored_totals | new_totals
        retention = self._context.config.retention
        if retention.items is not None or retention.events is not None:  # then item records expire too
            rows = table.row_index.find(np.fromiter(totals, np.int64))
            has_record = (rows >= 0) & (table.items["state"][rows] != 0)
            deleted_keys = [key for key, is_kept in zip(totals, has_record.tolist(), strict=True) if not is_kept]
            yield from self._total_store.delete_totals(deleted_keys)
            for key in deleted_keys:
                del totals[key]
        yield from self._total_store.raise_totals({key: totals[key] for key in new_totals if key in totals})
        yield from self._executor.map_steps(delete_expired_rows, self._expiring_users, self._cutoff_ms)
        arrays = yield from writer.compute(_make_feedback_arrays, feedback_sums, totals)
        if len(arrays["keys"]):
            yield from writer.write_arrays(FEEDBACK_ARRAYS, arrays)
        event_sums = yield from writer.compute(self._event_sums.merge_sums)
        self._event_sums = CodeSums()
        self._stored_totals = {}
        if event_sums.shape[1]:
            yield from writer.write_arrays(EVENT_TOTAL_ARRAYS, {"sums": event_sums[:, event_sums[0].argsort()]})

    def trim_logs(self) -> Steps[None]:
        """Delete the log entries that the published generation includes."""
        yield from gather_steps(
            *(
                log.trim_entries(b"%d" % (get_sequence_number(offset.encode()) + 1))
                for name, logs in self._logs.items()
                for log, offset in zip(logs, self.log_offsets[name], strict=True)
                if offset.encode() != START_POSITION
            )
        )

    def _count_rows(self, table: ItemTable) -> Steps[tuple[CodeSums, dict[int, ItemTotals]]]:
        """Return the sums of the unexpired rows, and the new totals of the items that have newly expired ones."""
        sums = CodeSums()
        new_totals: dict[int, ItemTotals] = {}

        def add_counts(counts: tuple[Words, dict[int, ItemTotals]]) -> None:
            sums.add_sums(counts[0])
            for key, addition in counts[1].items():
                totals = new_totals.get(key) or self._stored_totals.get(key, ItemTotals())
                new_totals[key] = ItemTotals(
                    latest_ms=max(totals.latest_ms, addition.latest_ms),
                    served_count=totals.served_count + addition.served_count,
                    impression_count=totals.impression_count + addition.impression_count,
                )

        if self._segments:
            groups = group_by_size(self._segments, lambda segment: segment.shape[0])
            shared = table, self._cutoff_ms, self._stored_totals
            yield from self._executor.run_steps(count_feedback, groups, *shared, consume=add_counts)
            self._executor.context.store.delete_group(FEEDBACK_ROWS)
        return sums, new_totals


def _make_feedback_arrays(code_sums: CodeSums, totals: dict[int, ItemTotals]) -> Arrays:
    """Return the input of `FeedbackCounts.from_arrays`."""
    sums = code_sums.merge_sums()
    slot_counts = count_slots(sums)
    keys, counts = count_items(sums, compute_examination_weights(slot_counts))
    expired_counts = np.zeros((len(totals), COLUMN_COUNT), np.int64)
    expired_counts[:, SERVED_COLUMN] = [item_totals.served_count for item_totals in totals.values()]
    expired_counts[:, IMPRESSION_COLUMN] = [item_totals.impression_count for item_totals in totals.values()]
    expired_keys = np.fromiter(totals, np.int64) if totals else NO_KEYS
    keys, counts = merge_counts(np.concatenate([keys, expired_keys]), np.concatenate([counts, expired_counts]))
    slots = np.flatnonzero(slot_counts.any(axis=0))
    return {"keys": keys, "counts": counts, "slots": slots, "slot_counts": slot_counts[:, slots]}
