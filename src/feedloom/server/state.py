"""One worker's state: the engine, the Predictors, the configuration watcher and the build scheduler."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from threading import Lock
from typing import Annotated

from fastapi import Depends, Request

from feedloom.config.file_watcher import FileWatcher
from feedloom.engine import AsyncEngine
from feedloom.engine.build_scheduler import BuildJob, BuildScheduler, ProcessBuild, TaskBuild
from feedloom.errors import ConfigError, StorageError
from feedloom.kernels.discovery import list_kernel_modules
from feedloom.kernels.jit import load_kernels
from feedloom.pagelog import PageLog
from feedloom.predictor.predictor import Predictor
from feedloom.server.metrics import ServerMetrics
from feedloom.server.settings import ServerSettings
from feedloom.storage.clients import is_embedded
from feedloom.storage.executor import RedisExecutor

CONFIG_POLL_SECONDS = 0.5
# Only builds and Predictors use these kernels, and some of their modules import scipy.
_NON_SERVING_MODULES = (
    "feedloom.builder",
    "feedloom.models.ease",
    "feedloom.models.transitions",
    "feedloom.predictor",
    "feedloom.similarity",
)
UserLocations = Mapping[str, tuple[float, float] | None]  # user id -> (latitude, longitude), if known
_logger = logging.getLogger("feedloom")


class ServerState:
    """The objects that all requests in one worker process share."""

    def __init__(self, settings: ServerSettings, engine: AsyncEngine | None, suggested_users: UserLocations) -> None:
        self.settings = settings
        self.suggested_users = suggested_users
        self.metrics = ServerMetrics()
        self._config_watcher = FileWatcher(settings.config)
        self.engine = engine or AsyncEngine(settings.redis, config=settings.config, namespace=settings.namespace)
        self._config_watcher.watch_paths(self.engine.service.runtime.compiled_config.model_paths)
        self.engine.service.observers.append(self.metrics.observe_page)
        if settings.page_log:
            self.engine.service.observers.append(PageLog(settings.page_log))
        self._builds_in_process = engine is not None or is_embedded(settings.redis)
        self._predictors: dict[str, Predictor] = {}
        self._predictor_executor: RedisExecutor | None = None
        self._predictor_lock = Lock()
        self._reload_lock = asyncio.Lock()

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """Load the catalogue and start the background tasks; on exit, cancel them and close the connections."""
        await asyncio.to_thread(_load_serving_kernels)
        await self._load_predictor_kernels()
        try:
            await self.engine.warm()
        except StorageError as error:
            _logger.warning("Starting, but not ready until Redis is reachable. %s", error)
        tasks = [asyncio.create_task(self._watch_config()), asyncio.create_task(self._follow_deployments())]
        if (interval := self.settings.build_every) is not None:
            scheduler = BuildScheduler(interval, self._start_build, self.metrics.count_build)
            tasks.append(asyncio.create_task(scheduler.poll_forever(self.engine)))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.engine.close()
            if self._predictor_executor is not None:
                self._predictor_executor.close()

    def get_predictor(self, name: str) -> Predictor | None:
        """Return the Predictor `name`, or None if it is not configured. May block on Redis: call it from a thread."""
        with self._predictor_lock:
            predictors = self._predictors
            if name not in predictors and (settings := self.engine.config.predictors.get(name)):
                self._predictor_executor = self._predictor_executor or RedisExecutor(self.settings.redis)
                predictors[name] = Predictor.from_settings(self._predictor_executor, name, settings)
            return predictors.get(name)

    async def reload_config(self) -> None:
        """Reload the configuration file. If it is invalid, keep the previous configuration and raise `ConfigError`."""
        async with self._reload_lock:
            file_signature = self._config_watcher.read_signatures()
            try:
                await self.engine.reload()
            except StorageError:  # the file may be valid, so the next poll retries
                raise
            except Exception as error:  # a plug-in's validators may raise any exception
                self._config_watcher.loaded_signatures = file_signature
                self.metrics.count_reload("refused")
                _logger.error(
                    "Reload failed; keeping the previous configuration: %s",
                    error,
                    exc_info=type(error) is not ConfigError,
                )
                raise ConfigError(str(error)) from error
            self._config_watcher.loaded_signatures = file_signature
            self._predictors = {}
            self._config_watcher.watch_paths(self.engine.service.runtime.compiled_config.model_paths)
            await self._load_predictor_kernels()
            self.metrics.count_reload("loaded")
            _logger.info("Reloaded the configuration.")

    def _start_build(self) -> BuildJob:
        """Start a build in a child process, or as a task if a child process could not open this engine's store."""
        if self._builds_in_process:
            return TaskBuild(self.engine)
        settings = self.settings
        return ProcessBuild(settings.redis, settings.config, settings.namespace, settings.build_every)

    async def _watch_config(self) -> None:
        """Poll the configuration file and its model files, and reload when one changes."""
        while self.settings.config:
            await asyncio.sleep(CONFIG_POLL_SECONDS)
            if self._config_watcher.has_changed():
                with suppress(ConfigError, StorageError):
                    await self.reload_config()

    async def _follow_deployments(self) -> None:
        """Load each new deployment, so that no request has to start that."""
        follower = self.engine.service.follower
        config = self.engine.config
        await self._load_predictor_kernels()
        while follower.is_following:
            if self.engine.config is not config:
                config = self.engine.config
                self._predictors = {}
                self.metrics.count_reload("loaded")
                await self._load_predictor_kernels()
            self.metrics.deployment_rejected.set(follower.rejection is not None)
            await asyncio.sleep(CONFIG_POLL_SECONDS)
            try:
                await self.engine.executor.run(follower.update())
            except StorageError:  # requests report an outage
                continue
            except Exception:  # nothing awaits this task, so an uncaught error would end it silently
                _logger.exception("Loading the deployment failed, and will be retried.")

    async def _load_predictor_kernels(self) -> None:
        """Import the Predictor's kernels in advance, so that its first request does not wait for them."""
        if self.engine.config.predictors:
            await asyncio.to_thread(import_module, "feedloom.predictor.update")


def _load_serving_kernels() -> None:
    """Load the kernels that a request would otherwise import on first use, such as those for muted words."""
    for module_name in list_kernel_modules():
        if not module_name.startswith(_NON_SERVING_MODULES):
            import_module(module_name)
    load_kernels()


async def _get_state(request: Request) -> ServerState:
    state: ServerState = request.app.state.server_state
    return state


StateDependency = Annotated[ServerState, Depends(_get_state)]
