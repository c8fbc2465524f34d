"""The worker's Prometheus metrics."""

import logging
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from feedloom.errors import ConfigError, StorageError

_log = logging.getLogger("feedloom")


class WorkerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.events = self._create_counter("events", "Events written to Redis, including duplicates.")
        self.dead_letters = self._create_counter("dead_letters", "Messages sent to the dead-letter topic.")
        self.retries = self._create_counter("retries", "Failed writes that will be retried.", "to")
        self.builds = self._create_counter("builds", "Builds run by this worker.", "outcome")
        self.deployment_rejected = Gauge(
            "feedloom_deployment_rejected",
            "1 if the deployed configuration cannot be loaded, so that an older one is in use.",
            registry=self.registry,
        )
        self.last_build_time = Gauge(
            "feedloom_last_build_timestamp_seconds", "Start time of the latest build.", registry=self.registry
        )

    def register_lag_collector(self, topic: str, get_lag: Callable[[], dict[int, int]]) -> None:
        self.registry.register(_LagCollector(topic, get_lag))

    def start_server(self, host: str, port: int) -> Callable[[], None]:
        """Serve the metrics over HTTP on a background thread, and return the function that stops the server."""
        try:
            server, _ = start_http_server(port, host, self.registry)
        except (OSError, UnicodeError) as error:  # UnicodeError: `host` cannot be IDNA-encoded
            reason = getattr(error, "strerror", "the host name is invalid")
            raise ConfigError(f"cannot serve metrics on port {port} of {host}: {reason}") from error
        return server.shutdown

    def _create_counter(self, name: str, description: str, *label_names: str) -> Counter:
        return Counter(name, description, labelnames=label_names, namespace="feedloom_worker", registry=self.registry)


class _LagCollector(Collector):
    """Queries the brokers at each scrape. If the query fails, the series is omitted, so it is never stale."""

    def __init__(self, topic: str, get_lag: Callable[[], dict[int, int]]) -> None:
        self._topic = topic
        self._get_lag = get_lag

    def collect(self) -> Iterator[GaugeMetricFamily]:
        description = "Records after the consumer group's committed offset."
        family = GaugeMetricFamily("feedloom_worker_lag_records", description, labels=("topic", "partition"))
        try:
            for partition, record_count in sorted(self._get_lag().items()):
                family.add_metric((self._topic, str(partition)), record_count)
        except StorageError as error:
            _log.warning("Omitting feedloom_worker_lag_records from this scrape: %s", error)
        yield family
