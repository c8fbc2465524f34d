"""The store's output equals that of prometheus_client's own metrics."""

from bisect import bisect_left

import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram

from feedloom.server.metric_store import MetricStore

BUCKETS = (0.001, 0.5, 1)


def list_samples(collector):
    samples = [sample for family in collector.collect() for sample in family.samples]
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for sample in samples
        if not sample.name.endswith("_created")
    }


@pytest.mark.parametrize("store_count", [1, 3])
def test_collected_samples_are_the_sums_over_all_stores(tmp_path, store_count):
    registry = CollectorRegistry()
    expected_counter = Counter("pages", "", ["surface"], registry=registry)
    expected_histogram = Histogram("seconds", "", ["surface"], buckets=BUCKETS, registry=registry)
    stores = [MetricStore(tmp_path if store_count > 1 else None) for _ in range(store_count)]
    counters = [store.add_family("pages", "", "surface") for store in stores]
    histograms = [store.add_family("seconds", "", "surface", buckets=BUCKETS) for store in stores]
    for index in range(4500):  # each store needs a second segment
        surface = f'é\n"{index % 2000}'
        seconds = index % 7 / 4
        expected_counter.labels(surface).inc(index)
        expected_histogram.labels(surface).observe(seconds)
        counters[index % store_count](surface)[0] += index
        histogram = histograms[index % store_count](surface)
        histogram[bisect_left(BUCKETS, seconds)] += 1
        histogram[-1] += seconds
    assert list_samples(stores[-1]) == list_samples(registry)


def test_a_partly_written_series_is_ignored(tmp_path):
    store = MetricStore(tmp_path)
    store.add_family("pages", "", "surface")("home")[0] += 2
    (path,) = tmp_path.glob("*.series")
    path.write_text(path.read_text() + '["pages", ["ca')
    assert list_samples(store) == {("pages_total", ("surface", "home")): 2}
