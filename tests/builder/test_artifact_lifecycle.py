"""Artifacts are declared, stored, rebuilt and loaded, and the failure of one affects nothing else."""

from typing import Literal

import numpy as np
import pytest

from feedloom import ConfigError, Event, Item
from feedloom.builder import artifact as artifact_module
from feedloom.builder.neighbour_indexes import ItemNeighbours
from feedloom.components import registry
from feedloom.engine.build_scheduler import get_build_status
from feedloom.index.neighbours import ITEM_INDEX, aggregate_neighbours
from feedloom.kernels.types import NO_ROWS
from feedloom.operations import examine
from feedloom.plugins import Artifact, Filter, register
from feedloom.storage.generations import SHARDS, GenerationReader
from tests.helpers import NOW, make_like_events

Failure = Literal["none", "build", "exit", "objects", "list", "write_input", "load"]
datasets = []
observed_values = []


class UserCount(Artifact):
    name: str = "user_count"
    size: int = 1
    failure: Failure = "none"

    def build(self, dataset):
        datasets.append(dataset)
        match self.failure:
            case "build":
                raise KeyError("ann")
            case "exit":
                raise SystemExit(1)
            case "objects":
                return {"counts": np.array([{}])}
            case "list":
                return [1]
            case "write_input":
                dataset.event_items[:] = 0
        return {"counts": np.full(self.size, dataset.user_count), "ids": np.array(dataset.item_ids)}

    def load(self, arrays, catalogue):
        assert self.failure != "load"
        return {"settings": self, **arrays}


class ArtifactReader(Filter):
    size: int = 1
    failure: Failure = "none"
    artifact_name: str = "user_count"

    def list_artifacts(self):
        return [UserCount(name=self.artifact_name, size=self.size, failure=self.failure)]

    def keep(self, context, candidates):
        observed_values.append(context.get_artifact("user_count"))
        return np.ones(len(candidates.rows), bool)


@pytest.fixture(autouse=True)
def register_reader(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    register("reader")(ArtifactReader)


def make_config(**options):
    filters = {"reader": {"deadline": "1m", **options}}
    return {"surfaces": {"home": {"nominators": {"item_similarity": {}}, "fallback": [], "filters": filters}}}


@pytest.fixture
def make_built_engine(make_engine):
    def make_built_engine(**options):
        engine = make_engine(make_config(**options))
        engine.record(
            make_like_events("ann", "p0", "p1") + make_like_events("bob", "p0") + make_like_events("cy", "p0")
        )
        engine.build()
        return engine

    return make_built_engine


def read_value(engine):
    """Return the artifact's value in a request, whose page must be intact."""
    observed_values.clear()
    page = engine.feed("bob", peek=True)
    assert (page.ids, list(page.degraded)) == (["p1"], [])
    return observed_values[-1]


def read_manifest(engine):
    return engine.executor.run(GenerationReader(engine.service.runtime.keys).read_manifest())


def list_shard_keys(engine):
    reader = GenerationReader(engine.service.runtime.keys)
    return [reader.get_shard_key(read_manifest(engine).name, shard) for shard in range(SHARDS)]


def test_large_arrays_are_stored_in_values_under_one_megabyte(make_built_engine, client):
    engine = make_built_engine(size=400_000)
    value = read_value(engine)
    assert np.array_equal(value["counts"], np.full(400_000, 3))
    assert sorted(value["ids"]) == ["p0", "p1"]
    assert max(len(stored) for key in list_shard_keys(engine) for stored in client.hvals(key)) < 1_000_000


def test_dataset_has_events_by_user_and_time(make_engine):
    engine = make_engine(make_config() | {"events": {"like": 3}})
    engine.record(Event("ann", item, "like", NOW + delay) for item, delay in [("late", -1), ("early", -9), ("next", 9)])
    engine.build()
    dataset = datasets[-1]
    assert [dataset.item_ids[item] for item in dataset.event_items] == ["early", "late"]
    assert dataset.event_users.tolist() == [0, 0]
    assert dataset.event_times.tolist() == [NOW - 9, NOW - 1]
    assert dataset.event_weights.tolist() == [3, 3]


@pytest.mark.parametrize("failure", ["build", "exit", "objects", "list", "write_input"])
def test_failed_build_of_one_artifact_is_reported_and_spares_the_rest(make_built_engine, caplog, failure):
    engine = make_built_engine(failure=failure)
    assert "The artifact 'user_count' failed to build" in caplog.text
    assert read_value(engine) is None
    error = read_manifest(engine).artifact_errors["user_count"]
    assert "UserCount.build raised" in error
    assert "ann" not in error
    assert error in repr(examine(engine))


def test_failed_load_is_reported_and_spares_the_feed(make_built_engine, caplog):
    assert read_value(make_built_engine(failure="load")) is None
    assert "The artifact 'user_count' failed to load" in caplog.text


def test_lost_chunk_is_reported_and_spares_the_feed(make_built_engine, client, caplog):
    engine = make_built_engine(size=100_000)
    assert client.hdel(list_shard_keys(engine)[1], "artifact:user_count:1")
    assert read_value(engine) is None
    assert "Redis lacks 1 of 2 array chunks" in caplog.text


def test_unconfigured_builder_rebuilds_the_recorded_artifact(make_built_engine, make_engine):
    engine = make_built_engine(size=2)
    engine.forget_user("cy")
    make_engine().build()
    assert read_value(engine)["counts"].tolist() == [2, 2]


def test_builder_without_the_class_keeps_the_declaration_but_not_the_arrays(
    make_built_engine, make_engine, monkeypatch, clock, caplog
):
    engine = make_built_engine(size=2)
    engine.forget_user("cy")
    builder = make_engine()
    with monkeypatch.context() as patch:
        patch.delitem(artifact_module._classes, UserCount.kind)
        builder.build()
        clock.now += 100
        assert not builder.executor.run(get_build_status(builder.service.runtime, 10)).is_due
    assert "The artifact 'user_count' was not built: the builder has no class" in caplog.text
    assert read_value(engine) is None
    assert engine.executor.run(get_build_status(engine.service.runtime, 10)).is_due
    builder.build()
    assert read_value(engine)["counts"].tolist() == [2, 2]


def test_old_arrays_are_loaded_with_their_own_settings_until_the_next_build(make_built_engine):
    engine = make_built_engine(size=2)
    engine.reload(make_config(size=5))
    assert read_value(engine)["settings"].size == 2
    engine.build()
    assert read_value(engine)["settings"].size == 5


def test_undeclared_artifact_fails_its_reader(make_built_engine):
    assert list(make_built_engine(artifact_name="other").feed("bob").degraded) == ["reader"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"size": 2}, "give each its own name"), ({"artifact_name": ITEM_INDEX}, "is used by both ItemNeighbours and")],
)
def test_conflicting_declarations_are_a_configuration_error(make_engine, options, message):
    config = make_config()
    config["surfaces"]["home"]["filters"]["second"] = {"kind": "reader", **options}
    with pytest.raises(ConfigError, match=rf"surfaces\.home\.filters\.second.*{message}"):
        make_engine(config)


def test_neighbour_artifact_builds_and_loads_without_redis(make_built_engine):
    engine = make_built_engine()
    expected_score = engine.feed("bob", peek=True).entries[0].sources["item_similarity"]
    runtime = engine.service.runtime
    artifact = runtime.compiled_config.artifacts[ITEM_INDEX]
    assert isinstance(artifact, ItemNeighbours)
    catalogue = runtime.replica.view.catalogue
    index = artifact.load(artifact.build(datasets[-1]), catalogue)
    weights = np.array([runtime.compiled_config.config.events["like"]], float)
    rows, scores = aggregate_neighbours(index.cache.lists, catalogue.find(["p0"]), weights, 10, NO_ROWS)
    assert (catalogue.ids(rows), scores.tolist()) == (["p1"], [pytest.approx(expected_score)])


def test_dataset_lacks_the_items_and_events_of_an_erased_user(make_engine):
    engine = make_engine(make_config())
    engine.add_items([Item("public", "bob"), Item("private", "ann")])
    engine.record(make_like_events("ann", "public") + make_like_events("cy", "private"))
    engine.build()
    assert (sorted(datasets[-1].item_ids), datasets[-1].user_count) == (["private", "public"], 2)
    engine.forget_user("ann")
    engine.build()
    assert (datasets[-1].item_ids, datasets[-1].user_count) == (["public"], 0)
