"""Deploying a configuration to a namespace, and rolling it back."""

from dataclasses import replace

from feedloom.config import ConfigSource
from feedloom.config.bundle import ConfigBundle
from feedloom.config.loading import open_config_files, read_table
from feedloom.engine.compiled_config import compile_config
from feedloom.engine.runtime import Runtime
from feedloom.errors import ConfigError, InputError
from feedloom.storage.deployments import MAX_HISTORY_LENGTH, Deployment, DeploymentHistory, DeploymentStore
from feedloom.storage.keys import Keyspace
from feedloom.storage.migration import prepare_write
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps

NO_DEPLOYMENT = ""  # as `expected_version`: the namespace must have no deployment in force


def create_bundle(source: ConfigSource) -> ConfigBundle:
    """Validate `source`, and return it with the content of its model files. Raises ConfigError."""
    table = read_table(source)
    files = open_config_files(source)
    embedding_model = compile_config(source, files).embedding_model
    if embedding_model is not None and embedding_model.directory is not None:  # too large to store
        table["embeddings"]["model"] = str(embedding_model.directory)
    return ConfigBundle(table, files.contents)


def deploy_config(runtime: Runtime, source: ConfigSource, expected_version: str | None) -> Steps[str]:
    """Make `source` the namespace's configuration, unless it already is, and return its version."""
    if source is None:
        raise ConfigError("config must be a TOML path or a dict, not None; deploy {} for the built-in configuration")
    yield OFFLOAD_TO_THREAD
    packed = create_bundle(source).pack()
    version = compile_config(ConfigBundle.unpack(packed)).version  # checks exactly what other processes will read
    yield from prepare_write(runtime.keys)
    store = DeploymentStore(runtime.keys)
    deployment = Deployment(version=version, time=runtime.now(), name=(yield from store.write_bundle(packed)))

    def add_deployment(history: DeploymentHistory) -> DeploymentHistory:
        _check_version(history, expected_version)
        if history.current is None or history.current.version != version:
            return history.append(deployment)
        # An equal version adds no rollback step. Its bundle is replaced, which repairs one that Redis has lost.
        return replace(history, deployments=[*history.deployments[:-1], deployment])

    try:
        yield from store.update_history(add_deployment)
    except InputError:
        yield from store.delete_bundle(deployment.name)
        raise
    return version


def roll_back_config(runtime: Runtime, expected_version: str | None) -> Steps[str | None]:
    """Drop the current deployment. Returns the version of the previous one, or None for the built-in configuration."""

    def drop_deployment(history: DeploymentHistory) -> DeploymentHistory:
        if history.current is None:
            raise InputError(f"the namespace {runtime.keys.namespace!r} has no deployment to roll back")
        _check_version(history, expected_version)
        if history.is_truncated and len(history.deployments) == 1:
            raise InputError(
                f"the version before {history.current.version} is no longer stored, because only "
                f"{MAX_HISTORY_LENGTH} are kept; deploy it from its file"
            )
        return replace(history, deployments=history.deployments[:-1])

    history = yield from DeploymentStore(runtime.keys).update_history(drop_deployment)
    return history.current.version if history.current else None


def list_deployments(keys: Keyspace) -> Steps[list[Deployment]]:
    """Return the stored deployments, newest first."""
    history = yield from DeploymentStore(keys).read_history()
    return history.deployments[::-1]


def read_deployed_config(keys: Keyspace) -> Steps[ConfigBundle | None]:
    """Return the current deployment's configuration and model files, or None if there is no deployment."""
    store = DeploymentStore(keys)
    history = yield from store.read_history()
    if history.current is None:
        return None
    yield OFFLOAD_TO_THREAD
    return (yield from store.read_bundle(history.current))


def _check_version(history: DeploymentHistory, expected_version: str | None) -> None:
    version = history.current.version if history.current else NO_DEPLOYMENT
    if expected_version is not None and expected_version != version:
        raise InputError(f"expected_version is {expected_version!r}, but the deployed version is {version!r}")
