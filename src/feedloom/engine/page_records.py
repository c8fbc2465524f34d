"""Encodes a served page as a block, and stores the blocks of requests that commit nothing else."""

from collections.abc import Sequence
from functools import lru_cache
from time import time_ns
from typing import Any

import numpy as np

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.engine.passes import PipelineResult
from feedloom.engine.runtime import Runtime
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT, INT32_ARRAY, Indices, Rows
from feedloom.storage.feedback_rows import FORCED, SLOT_SHIFT
from feedloom.storage.keys import get_partition
from feedloom.storage.pages import EncodedLayout, PageLayout, Traffic
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import CommandBatch, ErrorTolerantBatch, Steps, continue_generator, resume_generator


def encode_page(
    context: Context, surface: CompiledSurface, passes: Sequence[PipelineResult], served: Rows, time_ms: int
) -> tuple[bytes, EncodedLayout]:
    """Return the block of the rows `served`, which `passes` selected, and its layout."""
    request = context.request
    if len(passes) == 1:
        result = passes[0]
        source_names = result.candidates.sources
        sources = result.reason_sources
        indices = result.page_indices
    else:
        entry_sources = [
            result.candidates.sources[source]
            for result in passes
            for source in result.reason_sources[result.page_indices].tolist()
        ]
        source_names = list(dict.fromkeys([*surface.names, *sorted(entry_sources)]))
        sources = np.array([source_names.index(name) for name in entry_sources], np.int32)
        indices = np.arange(len(served), dtype=np.int32)
    layout = _encode_layout(request.surface, surface.variant, surface.experiment, surface.traffic, *source_names)
    flags = surface.page_flags if request.variant is None else surface.page_flags | FORCED
    stamp = time_ms << TIME_SHIFT | flags
    return _pack_page(context.request_state, served, sources, indices, stamp, layout.id, time_ns()), layout


def send_with_pending_pages(runtime: Runtime, batch: CommandBatch, live_artifacts: Sequence[str]) -> Steps[list[Any]]:
    """Do `Replica.send_with_live_checks`, and store the pending pages in the same round trip.

    A Redis that rejects writes loses those pages' counts, and does not fail the reads.
    """
    commands = ErrorTolerantBatch()
    while True:
        try:
            user_digest, command = runtime.pending_pages.popleft()
        except IndexError:  # other threads pop too
            break
        commands.append(command)
        runtime.replica.feedback.written_partitions.add(get_partition(user_digest))
    write_count = len(commands)
    steps = runtime.replica.send_with_live_checks(batch, live_artifacts)
    reads = next(steps)
    assert isinstance(reads, list)
    commands += reads
    replies = (yield commands)[write_count:]
    if any(isinstance(reply, Exception) for reply in replies):
        replies = yield reads  # raises the error, if it recurs
    is_done, result = resume_generator(steps, replies)
    return result if is_done else (yield from continue_generator(steps, result))


def flush_pending_pages(runtime: Runtime) -> Steps[None]:
    """Store the pages that still wait for this process's next request."""
    if runtime.pending_pages:
        yield from send_with_pending_pages(runtime, [], ())


@lru_cache(maxsize=1024)
def _encode_layout(
    surface: str, variant: str | None, experiment: str | None, traffic: Traffic, *sources: str
) -> EncodedLayout:
    return PageLayout(
        surface=surface, variant=variant, experiment=experiment, traffic=traffic, sources=sources
    ).encode()


@compile_kernel(REQUEST_STATE, INT32_ARRAY, INT32_ARRAY, INT32_ARRAY, INT, INT, INT, checked=False)
def _pack_page(
    request_state: RequestState,
    rows: Rows,
    sources: Indices,
    indices: Indices,
    stamp: int,
    layout_id: int,
    nanoseconds: int,
) -> bytes:
    """Return the block of `rows`, whose sources are `sources[indices]`.

    The nonce is 31 bits of `nanoseconds`. It distinguishes and orders pages that the engine's clock gives one time.
    """
    items = request_state.eligibility.items
    words = np.zeros(2 + len(rows) + (len(rows) + 7) // 8, np.int64)
    words[0] = stamp | len(rows) << SLOT_SHIFT
    words[1] = (nanoseconds >> 12 & 0x7FFFFFFF) << 32 | layout_id
    for i in range(len(rows)):
        words[2 + i] = items[rows[i]].key
        words[2 + len(rows) + i // 8] |= np.int64(sources[indices[i]]) << 8 * (i % 8)
    return words.tobytes()
