"""The catalogue and the previous generation, as a build reads them."""

from feedloom.builder.executor import BuildExecutor
from feedloom.builder.settings import BuildContext
from feedloom.index.artifacts import ArtifactSource, read_artifacts
from feedloom.index.catalogue import Catalogue
from feedloom.index.counters import EventCounters
from feedloom.index.profile import DatasetProfile
from feedloom.index.view import ReplicaView
from feedloom.storage.steps import Steps, gather_steps


def load_view(context: BuildContext, executor: BuildExecutor, now: float) -> Steps[ReplicaView]:
    """Return the engine's own view if it has one or the dataset is small, and otherwise one without counts.

    A serving view holds the previous generation's counts and every event since, which a build does not need. The other
    kind has only the artifacts that the blends are trained on.
    """
    writer = executor.context.writer
    if not executor.is_large or context.replica.view is not None:
        view = yield from context.replica.get_current_view(now)
        yield from writer.renew_lease()
        return view
    (records, position), manifest = yield from gather_steps(context.items.load_records(), writer.read_manifest())
    catalogue = yield from writer.compute(Catalogue, records, context.replica.precisions)
    del records
    catalogue.records = yield from writer.compute(executor.local_files.map_records, catalogue.records)
    executor.release_memory()
    counters = EventCounters(catalogue, context.replica.weights, [])
    source = ArtifactSource(
        reader=writer,
        manifest=manifest,
        catalogue=catalogue,
        counters=counters,
        is_serving=False,
        is_embedded=context.replica.is_embedded,
    )
    loaders = [artifact for artifact in context.artifacts.values() if not (artifact.is_live or artifact.is_replay_safe)]
    return ReplicaView(
        catalogue=catalogue,
        counters=counters,
        manifest=manifest,
        profile=DatasetProfile(),
        position=position,
        offsets=[],
        artifacts=(yield from read_artifacts(loaders, source)),
    )
