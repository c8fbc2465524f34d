"""Counters and histograms as arrays of doubles, which a server's workers share through memory-mapped files.

A page updates about 60 values. With prometheus_client's own multiprocess metrics, each update takes a lock, a system
call and several Python calls.
"""

import json
import mmap
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_VALUE_BYTES = 8
_SEGMENT_BYTES = 1 << 16  # a multiple of `mmap.ALLOCATIONGRANULARITY`

# A counter has one value. A histogram has a count for each bucket, then one for +Inf, and then the sum.
type Series = memoryview[float]


class _Family(NamedTuple):
    description: str
    label_names: Sequence[str]
    buckets: Sequence[float] | None  # None for a counter

    @property
    def value_count(self) -> int:
        return 1 if self.buckets is None else len(self.buckets) + 2


class MetricStore(Collector):
    """One worker's series. With a `directory`, it collects the sums over every store that has written there.

    A store's `.values` file holds the doubles. Its `.series` file has a JSON line of name, labels and index per series.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._families: dict[str, _Family] = {}
        self._series: list[tuple[str, tuple[str, ...], Series]] = []
        self._lock = Lock()
        self._path: Path | None = None
        self._segment: Series = memoryview(b"").cast("d")
        self._next_index = 0  # in the file, of the first value of `_segment`

    def add_family(
        self, name: str, description: str, *label_names: str, buckets: Sequence[float] | None = None
    ) -> Callable[..., Series]:
        """Declare a counter, or a histogram with `buckets`. Returns a function from label values to their series."""
        self._families[name] = _Family(description=description, label_names=label_names, buckets=buckets)
        return cache(lambda *labels: self._allocate_series(name, tuple(map(str, labels))))

    def collect(self) -> Iterator[Metric]:
        totals: dict[str, dict[tuple[str, ...], list[float]]] = {name: {} for name in self._families}
        for name, labels, series in list(self._series) if self._directory is None else self._read_all(self._directory):
            previous = totals[name].get(labels, [0.0] * len(series))
            totals[name][labels] = [total + value for total, value in zip(previous, series, strict=True)]
        for name, (description, label_names, buckets) in self._families.items():
            if buckets is None:
                counter = CounterMetricFamily(name, description, labels=label_names)
                for labels, values in totals[name].items():
                    counter.add_metric(labels, values[0])
                yield counter
                continue
            bounds = [*map(floatToGoString, buckets), "+Inf"]
            histogram = HistogramMetricFamily(name, description, labels=label_names)
            for labels, values in totals[name].items():
                histogram.add_metric(labels, list(zip(bounds, accumulate(values[:-1]), strict=True)), values[-1])
            yield histogram

    def _allocate_series(self, name: str, labels: tuple[str, ...]) -> Series:
        length = self._families[name].value_count
        with self._lock:
            if len(self._segment) < length:
                self._segment, self._next_index = self._add_segment()
            series = self._segment[:length]
            if self._path is not None:
                with self._path.with_suffix(".series").open("a", encoding="ascii") as file:
                    file.write(json.dumps([name, labels, self._next_index]) + "\n")
            self._segment = self._segment[length:]
            self._next_index += length
            self._series.append((name, labels, series))
        return series

    def _add_segment(self) -> tuple[Series, int]:
        """Return new zeros and their index in the file. The file is named on first use, which follows any fork."""
        if self._directory is None:
            return memoryview(bytearray(_SEGMENT_BYTES)).cast("d"), 0
        self._path = self._path or self._directory / f"{secrets.token_hex(8)}.values"
        with self._path.open("a+b") as file:
            offset = file.tell()
            file.write(bytes(_SEGMENT_BYTES))  # a write to a sparse mapping would be SIGBUS on a full disk
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), _SEGMENT_BYTES, offset=offset)).cast("d"), offset // _VALUE_BYTES

    def _read_all(self, directory: Path) -> Iterator[tuple[str, tuple[str, ...], Series]]:
        for path in directory.glob("*.series"):
            *lines, _ = path.read_text(encoding="ascii").split("\n")  # the last line is empty, or still being written
            content = path.with_suffix(".values").read_bytes()
            values = memoryview(content)[: len(content) - len(content) % _VALUE_BYTES].cast("d")
            for name, labels, index in map(json.loads, lines):
                yield name, tuple(labels), values[index : index + self._families[name].value_count]
