"""The build: derives a generation of counts and artifacts from the source data, and publishes it.

This module orders the steps, and a `BuildExecutor` runs them. Between steps the process holds the catalogue, and
results whose size depends on the number of items; the events are in spill files.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import numpy as np

from feedloom.builder.aggregation import aggregate_events
from feedloom.builder.artifact_building import write_artifacts
from feedloom.builder.blend_artifact import BLENDS, BlendArtifact, encode_models
from feedloom.builder.build_view import load_view
from feedloom.builder.dataset import BuildDataset, ItemTable
from feedloom.builder.event_scan import EventScan, scan_events
from feedloom.builder.executor import BuildExecutor, StepContext, WorkerLostError
from feedloom.builder.feedback import FeedbackBuilder
from feedloom.builder.feedback_scan import FeedbackPlan, FeedbackScan, scan_feedback
from feedloom.builder.partitioned_dataset import group_segments
from feedloom.builder.profile import compute_profile
from feedloom.builder.recent_events import read_recent_events
from feedloom.builder.retention import can_expire_items, expire_events, expire_items
from feedloom.builder.settings import BuildContext, resolve_build_settings
from feedloom.builder.spill import read_array
from feedloom.builder.training_requests import TrainingInputs
from feedloom.config.schema import RetentionSettings
from feedloom.index.neighbours import NEXT_INDEX
from feedloom.kernels.types import NO_KEYS, Keys
from feedloom.storage.baskets import BasketStore
from feedloom.storage.change_log import START_POSITION
from feedloom.storage.event_values import split_value_rows
from feedloom.storage.generations import GenerationManifest, GenerationWriter
from feedloom.storage.keys import PARTITION_COUNT
from feedloom.storage.migration import prepare_write
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps, gather_steps
from feedloom.storage.users import BlockAudit
from feedloom.storage.weight_table import encode_event_weights

ProgressCallback = Callable[[str, int, int], None]  # stage, completed count, total count
ExecutorFactory = Callable[[GenerationWriter], BuildExecutor]
MAX_ATTEMPTS = 3  # a build starts again if it loses a worker
_log = logging.getLogger("feedloom")


class _PartitionScan(NamedTuple):
    events: EventScan
    feedback: FeedbackScan
    item_keys: Keys  # the distinct items of the events; empty unless items may expire


def run_build(
    context: BuildContext, progress: ProgressCallback, wait: bool, create_executor: ExecutorFactory = BuildExecutor
) -> Steps[bool]:
    """Build and publish a generation. Returns False if `wait` is false and another builder holds the lease."""
    yield OFFLOAD_TO_THREAD
    yield from prepare_write(context.keys)
    for _ in range(MAX_ATTEMPTS - 1):
        try:
            return (yield from _attempt_build(context, progress, wait, create_executor))
        except WorkerLostError as error:  # reading only its partitions again would give counts of two different times
            _log.warning("The build starts again, because %s.", error)
            wait = True
    return (yield from _attempt_build(context, progress, wait, create_executor))


def _attempt_build(
    context: BuildContext, progress: ProgressCallback, wait: bool, create_executor: ExecutorFactory
) -> Steps[bool]:
    writer = GenerationWriter(context.keys)
    block_audit = BlockAudit()
    if not (yield from writer.acquire_lease(wait)):
        return False
    try:
        yield from writer.delete_orphans()
        executor = create_executor(writer)
        try:
            feedback = FeedbackBuilder(context, executor)
            manifest = yield from _write_generation(context, executor, block_audit, feedback, progress)
        finally:
            executor.close()
        yield from writer.publish(manifest)
    except Exception:
        yield from writer.release_lease()
        raise
    yield from gather_steps(context.items.trim_erased_records(), BasketStore(context.keys).trim_erased_records())
    yield from feedback.trim_logs()
    yield from block_audit.repair_index(context.keys)
    yield from writer.release_lease()
    return True


def _write_generation(
    context: BuildContext,
    executor: BuildExecutor,
    block_audit: BlockAudit,
    feedback: FeedbackBuilder,
    progress: ProgressCallback,
) -> Steps[GenerationManifest]:
    """Write every part of a generation except its manifest, and return that."""
    writer = executor.context.writer
    (catalogue_position,) = yield [("GET", context.items.log.head)]
    now = context.clock()
    scans, item_keys = yield from _scan_partitions(context, executor, block_audit, feedback, now, progress)
    segments = [segment for scan in scans for segment in scan.segments]
    executor.is_large = len(group_segments(segments)) > 1
    executor.release_memory()
    read_view = partial(load_view, context, executor, now)
    yield from expire_items(context, writer, item_keys, now, read_view)
    view = yield from read_view()
    table = yield from writer.compute(ItemTable.from_catalogue, view.catalogue)
    executor.cache_value(table)
    yield from feedback.write_arrays(table)

    previous = yield from writer.read_manifest()
    # After the scan, so that the type of every event that was read is in the settings.
    resolved = yield from resolve_build_settings(context, previous)
    resolved.log_unweighted_types()
    weights = encode_event_weights(resolved.settings.event_weights)
    base = yield from writer.compute(BuildDataset.from_catalogue, view.catalogue, table, weights, now)
    aggregates = yield from aggregate_events(executor, segments, base, table)
    dataset = aggregates.dataset
    artifact_errors, replay_safe_arrays = yield from write_artifacts(
        dataset, resolved, partial(progress, "building artifacts")
    )
    recent = yield from read_recent_events(dataset)
    profile = yield from compute_profile(dataset, recent)
    if isinstance(blends := resolved.artifacts.get(BLENDS), BlendArtifact):
        progress("learning the blend", 0, 1)
        executor.release_memory()
        inputs = TrainingInputs(
            view=view,
            partitions=dataset,
            recent=recent,
            counts=aggregates.counts,
            profile=profile,
            user_digests=[scan.user_digests for scan in scans],
            artifacts={name: artifact for name, artifact in resolved.artifacts.items() if name not in artifact_errors},
            replay_safe_arrays=replay_safe_arrays,
        )
        yield from blends.write(writer, encode_models((yield from context.train_blends(writer, blends, inputs))))
        progress("learning the blend", 1, 1)
    return GenerationManifest(
        name=writer.name,
        built=now,
        offsets=[scan.offset for scan in scans],
        chunks=aggregates.count_chunk_count,
        count_columns=aggregates.count_column_count,
        profile=asdict(profile),
        neighbours={NEXT_INDEX: 0} | writer.neighbour_counts,  # the released format always has this key
        array_chunks=writer.array_chunk_counts,
        log_offsets=feedback.log_offsets,
        artifact_errors=artifact_errors,
        missing_code=sorted(resolved.settings.artifacts.keys() - resolved.artifacts.keys()),
        settings=resolved.settings.model_dump(mode="json"),
        catalogue_position=(catalogue_position or START_POSITION).decode(),
        next_event_time=aggregates.next_event_time,
        sequence_number=0 if aggregates.count_chunk_count and not previous.chunks else previous.sequence_number + 1,
    )


def _scan_partitions(
    context: BuildContext,
    executor: BuildExecutor,
    block_audit: BlockAudit,
    feedback: FeedbackBuilder,
    now: float,
    progress: ProgressCallback,
) -> Steps[tuple[list[EventScan], Keys]]:
    """Return each partition's scan, and the keys of the items with events if items may expire."""
    plan = yield from feedback.begin(now)
    scans: list[EventScan] = []
    item_keys = NO_KEYS

    def add_scan(scan: _PartitionScan) -> None:
        nonlocal item_keys
        block_audit.add_audit(scan.events.block_audit)
        feedback.add_scan(len(scans), scan.feedback)
        item_keys = np.union1d(item_keys, scan.item_keys)
        scans.append(scan.events._replace(block_audit=block_audit))
        progress("reading events", len(scans), PARTITION_COUNT)

    progress("reading events", 0, PARTITION_COUNT)
    shared = context.config.retention, now, plan
    yield from executor.run_steps(_scan_partition, range(PARTITION_COUNT), *shared, consume=add_scan)
    return scans, item_keys


def _scan_partition(
    context: StepContext, partition: int, retention: RetentionSettings, now: float, plan: FeedbackPlan
) -> Steps[_PartitionScan]:
    yield from expire_events(context.writer, partition, retention, now)
    events = yield from scan_events(context, partition)
    feedback = yield from scan_feedback(context, partition, plan, events)
    item_keys = NO_KEYS
    if can_expire_items(retention):
        item_keys = events.discounted_items
        for segment in events.segments:
            item_keys = np.union1d(item_keys, split_value_rows(read_array(context.store, segment.events))[0][:, 0])
    return _PartitionScan(events=events, feedback=feedback, item_keys=item_keys)
