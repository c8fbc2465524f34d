"""The worker's main loop."""

import gc
import logging
import signal
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from threading import Event, Thread

from feedloom.config.file_watcher import FileWatcher
from feedloom.engine.build_scheduler import BuildScheduler, ProcessBuild
from feedloom.errors import StorageError
from feedloom.storage.migration import prepare_write
from feedloom.streaming.metrics import WorkerMetrics
from feedloom.streaming.refit_scheduler import RefitScheduler
from feedloom.streaming.settings import StreamSettings, WorkerSettings
lazy from feedloom.streaming.admin import KafkaAdmin
lazy from feedloom.streaming.consumer import EventConsumer

MAINTENANCE_INTERVAL_SECONDS = 1.0
_log = logging.getLogger("feedloom")


def run_worker(settings: WorkerSettings) -> None:
    """Run until SIGINT or SIGTERM, then write the current batch, commit its offsets and return."""
    stop_event = Event()
    with Worker(settings, stop_event) as worker:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            # Set the event on a thread: a handler may interrupt `wait` while it holds the lock that `set` needs.
            signal.signal(signal_number, lambda *_: Thread(target=stop_event.set).start())
        gc.collect()
        gc.freeze()
        gc.set_threshold(200_000)  # a batch's objects have no reference cycles
        worker.run()
    _log.info("Stopped.")


class Worker(ExitStack):
    """The constructor fails if Redis, Kafka or the configuration is unusable. `run` tolerates later failures."""

    def __init__(self, settings: WorkerSettings, stop_event: Event) -> None:
        super().__init__()
        self.settings = settings
        self.stop_event = stop_event
        self.metrics = WorkerMetrics()
        self._config_watcher = FileWatcher(settings.config_path)
        self._next_maintenance_time = 0.0
        with ExitStack() as resources:
            self.engine = settings.create_engine()
            resources.callback(lambda: self.engine.close())  # a reload replaces `self.engine`
            self.engine.executor.run(prepare_write(self.engine.service.runtime.keys))
            if settings.metrics_address:
                resources.callback(self.metrics.start_server(*settings.metrics_address))
            self._scheduler = resources.enter_context(closing(self._create_scheduler()))
            self._refit_scheduler = None
            if settings.refit_interval_seconds is not None:
                self._refit_scheduler = resources.enter_context(closing(RefitScheduler(settings)))
            self._consumer = None
            if settings.stream:
                self._consumer = resources.enter_context(closing(self._create_consumer(settings.stream)))
            self.push(resources.pop_all())

    def run(self) -> None:
        """Consume events and run maintenance until `stop_event` is set."""
        while not self.stop_event.is_set():
            self.run_maintenance()
            if self._consumer is None:
                self.stop_event.wait(MAINTENANCE_INTERVAL_SECONDS)
            else:
                self._consumer.process_batch(get_engine=lambda: self.engine, on_retry=self.run_maintenance)

    def run_maintenance(self) -> None:
        """Reload a changed configuration and poll the schedulers, at most once per maintenance interval."""
        if time.monotonic() >= self._next_maintenance_time:
            self._reload_config_if_changed()
            self._follow_deployment()
            self._scheduler.poll(self.engine)
            if self._refit_scheduler:
                self._refit_scheduler.poll(self.engine)
            self.metrics.last_build_time.set(self._scheduler.last_build_time)
            self._next_maintenance_time = time.monotonic() + MAINTENANCE_INTERVAL_SECONDS

    def _create_scheduler(self) -> BuildScheduler:
        settings = self.settings
        interval_seconds = settings.build_interval_seconds
        start_build = partial(
            ProcessBuild, settings.redis_url, settings.config_path, settings.namespace, interval_seconds
        )
        return BuildScheduler(interval_seconds, start_build, lambda outcome: self.metrics.builds.labels(outcome).inc())

    def _create_consumer(self, stream: StreamSettings) -> EventConsumer:
        admin = KafkaAdmin(stream)
        admin.ensure_topics()
        self.metrics.register_lag_collector(stream.topic, admin.get_lag)
        consumer = EventConsumer(stream, self.metrics, self.stop_event)
        _log.info("Consuming topic %s in consumer group %s.", stream.topic, stream.group)
        return consumer

    def _follow_deployment(self) -> None:
        follower = self.engine.service.follower
        with suppress(StorageError):  # the scheduler and the consumer report an outage
            self.engine.executor.run(follower.update())
        self.metrics.deployment_rejected.set(follower.rejection is not None)

    def _reload_config_if_changed(self) -> None:
        if not self._config_watcher.has_changed():
            return
        file_signatures = self._config_watcher.read_signatures()
        try:
            new_engine = self.settings.create_engine()  # `reload` would load the catalogue, which is not needed here
        except StorageError:
            return
        except Exception as error:  # a plug-in's validators may raise any exception
            _log.error("Reloading failed; keeping the previous configuration: %s", error)
        else:
            self.engine.close()
            self.engine = new_engine
            _log.info("Reloaded the configuration.")
        self._config_watcher.loaded_signatures = file_signatures
