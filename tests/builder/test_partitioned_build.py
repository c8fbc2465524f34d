"""A build over many chunks gives the generation that one chunk gives, and leaves no spill file."""

import os
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from feedloom import Engine, Event, StorageError
from feedloom.builder import order_statistics, recent_events, spill, training_requests
from feedloom.builder.partitioned_dataset import PartitionedDataset
from feedloom.components import registry
from feedloom.engine import blend_training
from feedloom.index import contributions
from feedloom.plugins import Artifact, Filter, register
from feedloom.similarity import sparse_index
from tests.builder.generation_dump import (
    CONFIG,
    dump_generation,
    unpublish_generation,
    use_small_partitions,
    write_dataset,
)
from tests.helpers import NOW, make_like_events

datasets = []


@pytest.fixture
def client(server):
    return server.client


class UserCounts(Artifact):
    name: str = "user-counts"

    def build(self, dataset):
        datasets.append(dataset)
        return {"counts": np.bincount(dataset.event_items, minlength=dataset.item_count)}


class MergedUserCounts(UserCounts):
    name: str = "merged-user-counts"

    def merge_arrays(self, first, second):
        return {"counts": first["counts"] + second["counts"]}


@pytest.fixture
def plugin_config(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    datasets.clear()

    @register("count_reader")
    class CountReader(Filter):
        def list_artifacts(self):
            return [UserCounts(), MergedUserCounts()]

        def keep(self, context, candidates):
            return np.ones(len(candidates.rows), bool)

    return {"surfaces": {"home": {"extends": "home", "filters": {"count_reader": {}}}}}


def list_open_files(directory):
    descriptors = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [path for path in descriptors if os.readlink(path).startswith(str(directory))]


@pytest.mark.parametrize("has_small_limits", [False, True])
def test_chunks_do_not_change_the_generation(make_engine, client, monkeypatch, has_small_limits):
    """The small limits make every truncation happen: of recent events, of unlisted entries and of bitmap sets."""
    monkeypatch.setattr(training_requests, "MAX_REQUESTS", 100)
    if has_small_limits:
        monkeypatch.setattr(contributions, "MAX_UNLISTED_ENTRIES", 10)
        monkeypatch.setattr(sparse_index, "MAX_BITMAP_SETS", 3)
        monkeypatch.setattr(order_statistics, "SAMPLE_STEP", 4)
        monkeypatch.setattr(training_requests, "MAX_WINDOW_EVENTS", 300)
        monkeypatch.setattr(blend_training, "_MAX_SPLIT_EVENTS", 10_000)
        monkeypatch.setattr(recent_events, "MAX_RECENT_EVENTS", 3000)
    engine = make_engine(CONFIG)
    write_dataset(engine)
    engine.build()
    expected = dump_generation(engine, client)
    assert all(expected[name] for name in (b"i", b"a", b"n", b"e", "sessions", "text", "blends"))

    unpublish_generation(engine, client)
    use_small_partitions(monkeypatch)
    monkeypatch.setattr(PartitionedDataset, "load_all", None)
    builder = make_engine(CONFIG)
    builder.build()
    assert builder.service.runtime.replica.view is None
    assert dump_generation(engine, client) == expected


def test_later_build_trains_on_the_previous_generation_without_a_serving_view(server, clock, monkeypatch):
    monkeypatch.setattr(training_requests, "MAX_REQUESTS", 80)
    generations = []
    for namespace in ("one chunk", "many chunks"):
        clock.now = NOW
        with Engine(server.url, config=CONFIG, namespace=namespace, clock=clock) as engine:
            write_dataset(engine, 3000)
            engine.build()
            clock.now += 1000
            engine.record(Event(f"u{n}", f"p{n % 5 * 60 + n % 7}", "like", clock.now - n) for n in range(200))
        with Engine(server.url, config=CONFIG, namespace=namespace, clock=clock) as builder:
            monkeypatch.setattr(blend_training, "_select_past", None)
            builder.build()
            generations.append(dump_generation(builder, server.client))
        monkeypatch.undo()
        monkeypatch.setattr(training_requests, "MAX_REQUESTS", 80)
        use_small_partitions(monkeypatch, 500)
    assert generations[0]["blends"] == generations[1]["blends"] != []


def test_plugin_gets_chunks_only_if_it_merges_arrays(make_engine, client, monkeypatch, plugin_config):
    engine = make_engine(plugin_config)
    engine.record(Event(f"u{n % 50}", f"p{n % 7}", "like", NOW - n) for n in range(300))
    use_small_partitions(monkeypatch, 50)
    engine.build()
    whole, *chunks = datasets
    assert len(whole.event_times) == sum(len(chunk.event_times) for chunk in chunks) == 300
    assert max(len(chunk.event_times) for chunk in chunks) <= 50
    assert (np.lexsort((whole.event_times, whole.user_keys[whole.event_users])) == np.arange(300)).all()
    generation = dump_generation(engine, client)
    assert generation["user-counts"] == generation["merged-user-counts"]


def test_failed_merge_disables_only_its_artifact(make_engine, monkeypatch, plugin_config):
    monkeypatch.setattr(MergedUserCounts, "merge_arrays", lambda self, first, second: 1 / 0)
    engine = make_engine(plugin_config)
    engine.record(Event(f"u{n}", "p", "like", NOW) for n in range(20))
    use_small_partitions(monkeypatch, 5)
    engine.build()
    engine.warm()
    assert list(engine.service.runtime.replica.view.manifest.artifact_errors) == ["merged-user-counts"]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs procfs")
def test_spill_files_are_private_and_are_closed_after_a_failure(make_engine, monkeypatch, tmp_path):
    def fail_with_open_files(stage, *_):
        if stage == "building artifacts":
            statuses.extend(path.stat() for path in list_open_files(tmp_path))
            raise LookupError

    statuses = []
    monkeypatch.setattr(spill, "MAX_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    engine = make_engine()
    engine.record(make_like_events("ann", "a", "b"))
    with pytest.raises(LookupError) as error:
        engine.build(progress=fail_with_open_files)
    assert {(stat.S_IMODE(status.st_mode), status.st_nlink) for status in statuses} == {(0o600, 0)}
    assert error.traceback and not list_open_files(tmp_path)


def test_unusable_spill_directory_fails_the_build_and_releases_its_lease(make_engine, monkeypatch, tmp_path):
    engine = make_engine()
    engine.record(make_like_events("ann", "a", "b"))
    with monkeypatch.context() as patch:
        patch.setattr(spill, "MAX_MEMORY_BYTES", 1)
        patch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        with pytest.raises(StorageError, match=r"cannot write a spill file.*absent.*TMPDIR"):
            engine.build()
    assert engine.build(wait=False)


@pytest.mark.parametrize("seed", range(10))
def test_bounds_from_samples_contain_the_ranked_value(monkeypatch, seed):
    monkeypatch.setattr(order_statistics, "SAMPLE_STEP", 4)
    rng = np.random.default_rng(seed)
    chunks = [rng.integers(10 * chunk, 60, rng.integers(40)).astype(float) for chunk in range(5)]
    samples = list(map(order_statistics.sample_values, chunks))
    for rank, value in enumerate(np.sort(np.concatenate(chunks))[::-1]):
        lower, upper = order_statistics.find_bounds(samples, rank)
        assert lower <= value <= upper
