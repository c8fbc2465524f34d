"""The builder's view of an engine."""

import re
from functools import partial
from importlib.util import find_spec

from feedloom.builder.build import ExecutorFactory
from feedloom.builder.executor import BuildExecutor
from feedloom.builder.settings import BuildContext
from feedloom.config.schema import RetentionSettings
from feedloom.engine.blend_training import train_blends
from feedloom.engine.runtime import Runtime
from feedloom.errors import ConfigError, InputError, format_value
lazy from feedloom.builder.dask_executor import DaskExecutor

_SCHEDULER_ADDRESS = re.compile(r"((tcp|tls|wss?)://)?([\w.-]+|\[[0-9A-Fa-f:.]+\]):\d{1,5}")


def select_executor(scheduler: str | None, redis_url: str | None) -> ExecutorFactory:
    """`redis_url` is None if another process cannot open the engine's store."""
    if scheduler is None:
        return BuildExecutor
    if not isinstance(scheduler, str) or not _SCHEDULER_ADDRESS.fullmatch(scheduler):
        raise InputError(f"scheduler must be an address such as tcp://host:8786, not {format_value(scheduler)}")
    if redis_url is None:
        raise ConfigError(
            "a build with a scheduler needs an engine that was created from the URL of a Redis server, "
            "because each Dask worker connects to it"
        )
    if find_spec("distributed") is None:
        raise ConfigError("a build with a scheduler needs Dask: pip install 'feedloom[dask]'")
    return partial(DaskExecutor, scheduler, redis_url)


def create_build_context(runtime: Runtime) -> BuildContext:
    """A process that cannot load the deployed version builds like one with no configuration, and deletes nothing."""
    compiled_config = runtime.compiled_config
    is_outdated = runtime.follower.rejection is not None
    config = compiled_config.config
    if is_outdated:
        config = config.model_copy(update={"retention": RetentionSettings()})
    return BuildContext(
        keys=runtime.keys,
        items=runtime.items,
        replica=runtime.replica,
        config=config,
        is_configured=compiled_config.is_configured and not is_outdated,
        is_deployed=compiled_config.is_deployed or is_outdated,
        artifacts=compiled_config.artifacts,
        clock=runtime.now,
        train_blends=train_blends,
    )
