"""Builds and stores each artifact, in the way that holds the fewest events in memory."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched

from feedloom.builder.artifact import Artifact
from feedloom.builder.blend_artifact import BlendArtifact
from feedloom.builder.dataset import BuildDataset
from feedloom.builder.executor import StepContext
from feedloom.builder.neighbour_artifact import ShardedNeighbours
from feedloom.builder.partitioned_dataset import PartitionedDataset, StoredChunk
from feedloom.builder.settings import ResolvedSettings
from feedloom.builder.spill import ArrayRef
from feedloom.storage.array_encoding import Arrays
from feedloom.storage.steps import Steps

_CHUNKS_PER_STEP = 8  # whose arrays a worker merges before it returns them
_ARTIFACTS = "artifacts"  # the spill group
_log = logging.getLogger("feedloom")


def write_artifacts(
    dataset: PartitionedDataset, resolved: ResolvedSettings, progress: Callable[[int, int], None]
) -> Steps[tuple[dict[str, str], dict[str, dict[str, ArrayRef]]]]:
    """Build and store each artifact but the blends. Returns errors, and the arrays of replay-safe artifacts, by name.

    The previous arrays of a failed artifact are not copied, because they may derive from users who were erased since.
    """
    executor = dataset.executor
    writer = executor.context.writer
    declarations = resolved.settings.artifacts
    errors = {}
    replay_safe_arrays = {}
    for i, (name, declaration) in enumerate(declarations.items()):
        progress(i, len(declarations))
        artifact = resolved.artifacts.get(name)
        if isinstance(artifact, BlendArtifact):
            continue
        if artifact is None:
            errors[name] = (
                f"the builder has no class {declaration.kind} that accepts its settings; "
                "run the builder with the application's configuration and plug-ins"
            )
            _log.error("The artifact %r was not built: %s.", name, errors[name])
            continue
        if artifact.built_in and isinstance(artifact, ShardedNeighbours) and len(dataset.chunks) > 1:
            writer.neighbour_counts[name] = yield from artifact.write_shards(dataset)
            continue
        try:
            arrays = yield from _build_arrays(artifact, dataset)
        except _PluginError as error:
            # The exception's message may name a user, so only its type is stored.
            error_type = type(error.__cause__).__name__
            errors[name] = f"{artifact.kind}.build raised {error_type}; the builder's log has the traceback"
            _log.error(
                "The artifact %r failed to build; the generation is published without it.",
                name,
                exc_info=error.__cause__,
            )
            continue
        executor.release_memory()
        yield from artifact.write(writer, arrays)
        if artifact.is_replay_safe:
            replay_safe_arrays[name] = {
                key: executor.local_files.write_array(_ARTIFACTS, array) for key, array in arrays.items()
            }
        del arrays
        executor.release_memory()
    progress(len(declarations), len(declarations))
    return errors, replay_safe_arrays


class _PluginError(Exception):
    """Its cause was raised by a plug-in's code. Any other exception fails the build."""


def _build_arrays(artifact: Artifact, dataset: PartitionedDataset) -> Steps[Arrays]:
    """A plug-in runs in this process, which is the only one that is known to have its class."""
    writer = dataset.executor.context.writer
    if not artifact.reads_events:
        return (yield from writer.compute(_build_chunks, artifact, [dataset.base]))
    if type(artifact).merge_arrays is Artifact.merge_arrays:
        return (yield from writer.compute(lambda: _build_chunks(artifact, [dataset.load_all()])))
    if not artifact.built_in:
        return (yield from writer.compute(_build_chunks, artifact, dataset.iterate_chunks()))
    results: list[Arrays] = []

    def add_arrays(arrays: Arrays) -> None:
        results.append(artifact.merge_arrays(results.pop(), arrays) if results else arrays)

    groups = batched(dataset.chunks, _CHUNKS_PER_STEP)
    yield from dataset.executor.run_steps(_build_stored_chunks, groups, dataset.header, artifact, consume=add_arrays)
    return results[0]


def _build_stored_chunks(
    context: StepContext, chunks: Iterable[StoredChunk], header: BuildDataset, artifact: Artifact
) -> Arrays:
    return _build_chunks(artifact, (chunk.load_dataset(context.store, header) for chunk in chunks))


def _build_chunks(artifact: Artifact, datasets: Iterable[BuildDataset]) -> Arrays:
    """Return the merged arrays of `datasets`, of which there is at least one."""
    results: list[Arrays] = []
    for dataset in datasets:
        arrays = _call_method(
            artifact, partial(artifact.build, dataset if artifact.built_in else dataset.make_read_only())
        )
        if results:
            arrays = _call_method(artifact, partial(artifact.merge_arrays, results.pop(), arrays))
        results.append(arrays)
    return results[0]


def _call_method(artifact: Artifact, method: Callable[[], Arrays]) -> Arrays:
    if artifact.built_in:
        return method()
    try:
        arrays = method()
        artifact.check_arrays(arrays)
    except (Exception, SystemExit) as error:
        raise _PluginError from error
    return arrays
