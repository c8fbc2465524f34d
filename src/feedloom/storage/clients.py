"""Creates redis-py clients that have short timeouts and no retries of their own, and encodes commands for them."""

import inspect
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from hiredis import pack_command
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from feedloom.errors import ConfigError, StorageError
from feedloom.storage.retry import TIMEOUT_SECONDS
from feedloom.storage.steps import CommandBatch
from feedloom.storage.urls import RedisUrl, parse_url, validate_options

REDIS_ERRORS = (RedisError, RedisClusterException, OSError)
MAX_CONNECTIONS = 128  # per server, for a client created from a URL
_REDIS_PY_MAX_CONNECTIONS = 100
_FAKEREDIS_CHUNK_BYTES = 4096
# The redis-py parameters that a query string can express. The others take Python objects.
_URL_OPTIONS = frozenset({
    "client_name", "db", "decode_responses", "encoding", "encoding_errors", "health_check_interval", "host",
    "legacy_responses", "lib_name", "lib_version", "max_connections", "password", "port", "protocol", "retry_on_error",
    "retry_on_timeout", "socket_connect_timeout", "socket_keepalive", "socket_read_size", "socket_timeout",
    "ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_cert_reqs", "ssl_certfile", "ssl_check_hostname", "ssl_ciphers",
    "ssl_exclude_verify_flags", "ssl_include_verify_flags", "ssl_keyfile", "ssl_min_version", "ssl_ocsp_expected_cert",
    "ssl_password", "ssl_validate_ocsp", "ssl_validate_ocsp_stapled", "username",
})  # fmt: skip


def open_client(url: str, module: ModuleType) -> Any:
    """Return a client of `module`, which is `redis` or `redis.asyncio`. Options in `url` override the defaults."""
    parsed = parse_url(url)
    validate_options(parsed, _list_supported_options(parsed, module))
    if is_embedded(url):
        return _open_embedded_client(module)
    client_class = module.RedisCluster if parsed.scheme.endswith("+cluster") else module.Redis
    try:
        return client_class.from_url(
            parsed.client_url,
            protocol=2,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=module.retry.Retry(NoBackoff(), 0),
            max_connections=MAX_CONNECTIONS,
        )
    except (ValueError, TypeError) as error:  # redis-py names the option, but the chained error quotes its value
        raise ConfigError(f"the Redis URL is invalid: {error}") from None
    except REDIS_ERRORS as error:
        raise StorageError(f"Redis is unavailable: {error}") from error


def is_embedded(target: object) -> bool:
    """Return whether `target` is a URL for the in-process store."""
    return isinstance(target, str) and target.startswith("memory://")


def get_server_address(target: Any) -> str | None:
    """Return a text without credentials that names the database of `target`, a URL or a client.

    Returns None for a store inside this process, and for an object that is not a client.
    """
    if is_embedded(target) or is_fakeredis(target):
        return None
    if isinstance(target, str):
        url = parse_url(target)
        parts = urlsplit(url.client_url)
        options: dict[str, Any] = {"path": parts.path}
        if url.scheme != "unix":
            options = {"host": parts.hostname, "port": parts.port, "db": parts.path.strip("/")}
        options |= url.options
    elif hasattr(target, "connection_pool"):
        pool = target.connection_pool
        options = {"host": getattr(pool, "service_name", None), **pool.connection_kwargs}  # Sentinel has no host
    elif hasattr(target, "get_nodes"):
        return min((node.name for node in target.get_nodes()), default="cluster")
    else:
        return None
    location = options.get("path") or f"{options.get('host') or 'localhost'}:{options.get('port') or 6379}"
    return f"{location}/{options.get('db') or 0}"


def is_fakeredis(client: Any) -> bool:
    """Return whether `client`, a client or a connection, is from fakeredis."""
    return type(client).__module__.startswith("fakeredis")


def get_max_connections(client: Any) -> int:
    """Return the size of the client's connection pool. A cluster client has one such pool for each node."""
    if hasattr(client, "connection_pool"):
        return int(client.connection_pool.max_connections)
    return int(client.get_connection_kwargs().get("max_connections") or _REDIS_PY_MAX_CONNECTIONS)


def pack_commands(commands: CommandBatch, client: Any) -> list[bytes]:
    """Return `commands` in RESP encoding, as the chunks to write.

    fakeredis copies the remainder of a chunk for each argument that it parses, so its chunks are small.
    """
    data = b"".join(map(pack_command, commands))
    if len(data) <= _FAKEREDIS_CHUNK_BYTES or not is_fakeredis(client):
        return [data]
    return [data[start : start + _FAKEREDIS_CHUNK_BYTES] for start in range(0, len(data), _FAKEREDIS_CHUNK_BYTES)]


def _list_supported_options(url: RedisUrl, module: ModuleType) -> frozenset[str]:
    """Return the query options that the classes of `module` accept for the scheme of `url`."""
    if url.scheme == "memory" or not url.options:
        return frozenset()
    connection_classes = {"redis": module.Connection, "rediss": module.SSLConnection}
    connection_class = connection_classes.get(url.scheme.removesuffix("+cluster"), module.UnixDomainSocketConnection)
    parameters = {"max_connections"}
    for base in connection_class.__mro__:
        parameters.update(inspect.signature(base.__init__).parameters)
    if url.scheme.endswith("+cluster") and module.__name__ == "redis.asyncio":
        parameters.intersection_update(inspect.signature(module.RedisCluster.__init__).parameters)
    return _URL_OPTIONS & parameters


def _open_embedded_client(module: ModuleType) -> Any:
    try:
        import fakeredis
    except ImportError as error:
        raise ConfigError("memory:// needs fakeredis: install feedloom with its extra `memory`") from error
    client_class = fakeredis.FakeAsyncRedis if module.__name__ == "redis.asyncio" else fakeredis.FakeRedis
    return client_class(server=fakeredis.FakeServer(), protocol=2, max_connections=MAX_CONNECTIONS)
