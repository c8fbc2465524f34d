"""Prometheus metrics. Every label is a route's template, a status or a name from the configuration."""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from threading import Lock
from time import perf_counter

from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from feedloom.engine import Page
from feedloom.server.metric_store import MetricStore

# prometheus_client reads this variable on import, and stores each worker's metrics in the directory.
MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_STAGE_BUCKETS_SECONDS = (25e-6, 1e-4, 25e-5, 0.001, 0.0025, 0.01, 0.05, 0.25, 1)
_REQUEST_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5, 30)


class ServerMetrics:
    """The metrics of one worker. Each is stored as a function from label values to a series."""

    def __init__(self) -> None:
        directory_name = os.environ.get(MULTIPROCESS_DIRECTORY_VARIABLE)
        directory = None if directory_name is None else Path(directory_name)
        store = MetricStore(directory)
        self._registry = CollectorRegistry()
        self._registry.register(store)
        if directory is None:
            ProcessCollector(registry=self._registry)
        else:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
            self._registry.register(WorkerProcessCollector(directory))
        self.deployment_rejected = Gauge(
            "feedloom_deployment_rejected",
            "1 if the deployed configuration cannot be loaded, so that an older one is in use.",
            registry=self._registry if directory is None else None,
            multiprocess_mode="mostrecent",
        )
        add_family = store.add_family
        self._requests = add_family("feedloom_http_requests", "Completed requests.", "route", "status")
        self._request_seconds = add_family(
            "feedloom_http_request_seconds", "Request latency.", "route", buckets=_REQUEST_BUCKETS_SECONDS
        )
        self._reloads = add_family("feedloom_config_reloads", "Reloads, counted by each worker.", "outcome")
        self._builds = add_family("feedloom_builds", "Scheduled builds by this server.", "outcome")
        self._pages = add_family("feedloom_pages", "Pages: served, peek or repeated.", "surface", "variant", "kind")
        self._stage_seconds = add_family(
            "feedloom_stage_seconds",
            "Time in a stage or nominator.",
            "surface",
            "stage",
            buckets=_STAGE_BUCKETS_SECONDS,
        )
        self._stage_items = add_family("feedloom_stage_items", "Items output by a stage.", "surface", "stage")
        self._served_items = add_family("feedloom_served_items", "Items served.", "surface")
        self._source_items = add_family("feedloom_source_items", "Served items by source.", "surface", "source")
        self._degraded_pages = add_family("feedloom_degraded", "Pages with a failed component.", "surface", "component")
        self._page_lock = Lock()  # `feed_many` observes its pages on threads

    def count_reload(self, outcome: str) -> None:
        self._reloads(outcome)[0] += 1

    def count_build(self, outcome: str) -> None:
        self._builds(outcome)[0] += 1

    def observe_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status)[0] += 1
        histogram = self._request_seconds(route)
        histogram[bisect_left(_REQUEST_BUCKETS_SECONDS, seconds)] += 1
        histogram[-1] += seconds

    def observe_page(self, page: Page) -> None:
        """Record a page. A repeated page ran no stages, and a peek serves no items."""
        surface = page.surface
        kind = "repeated" if page.repeated else "peek" if page.peek else "served"
        with self._page_lock:
            self._pages(surface, page.variant or "", kind)[0] += 1
            if page.repeated:
                return
            for (_, _, start_time), (stage, item_count, end_time) in pairwise(page._trace):  # `stages` is slower
                histogram = self._stage_seconds(surface, stage)
                histogram[bisect_left(_STAGE_BUCKETS_SECONDS, end_time - start_time)] += 1
                histogram[-1] += end_time - start_time
                self._stage_items(surface, stage)[0] += item_count
            for component in page.degraded:
                self._degraded_pages(surface, component)[0] += 1
            if not page.peek:
                self._served_items(surface)[0] += len(page.entries)
                sources = chain.from_iterable([entry.sources for entry in page.entries])
                for source, item_count in Counter(sources).items():
                    self._source_items(surface, source)[0] += item_count

    def render_text(self) -> bytes:
        """Return the metrics in Prometheus's text format.

        With several workers, they are summed over all that have run, and each live one has `process_*` metrics.
        """
        return generate_latest(self._registry)


class WorkerProcessCollector(Collector):
    """Collects `process_*` metrics, labelled by `pid`, for the workers that have a PID file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def register_current_process(self) -> None:
        (self._directory / f"{os.getpid()}.pid").touch()

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for path in sorted(self._directory.glob("*.pid")):
            metrics = list(ProcessCollector(pid=lambda pid=path.stem: pid, registry=None).collect())  # type: ignore[misc]
            if not metrics or not _is_in_process_group(int(path.stem)):  # the worker has exited
                continue
            for metric in metrics:
                family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                for sample in metric.samples:
                    family.add_sample(sample.name, {"pid": path.stem}, sample.value)
        yield from families.values()


def _is_in_process_group(pid: int) -> bool:
    """Return whether `pid` is in this process group: false for a PID that an unrelated process has reused."""
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:
        return False


class MetricsMiddleware:
    """Counts and times every request."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self.app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time = perf_counter()
        status = 499  # by convention, the client disconnected before the response

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        except Exception:
            status = 500
            raise
        finally:
            route = getattr(scope.get("route"), "path_format", "other")
            self._metrics.observe_request(route, status, perf_counter() - start_time)
