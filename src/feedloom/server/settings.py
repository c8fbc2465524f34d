"""Server settings and fixed request limits."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

from feedloom.errors import ConfigError

MAX_BODY_BYTES = 8 << 20
MAX_BATCH_SIZE = 10_000  # records or ids in one list
BODY_TIMEOUT_SECONDS = 30.0
API_KEY_VARIABLE = "FEEDLOOM_API_KEY"
_API_KEY_PATTERN = re.compile(r"[!-~]{16,}")


@dataclass(frozen=True)
class ServerSettings:
    """The settings of one server. Raises `ConfigError` if they are invalid or unsafe.

    A request may use any of `api_keys`. `allowed_hosts` are Host header values to accept in addition to loopback.
    `build_every` is the interval between builds in seconds, or None to disable scheduled builds.
    """

    redis: str = field(repr=False)
    config: str | None = None
    namespace: str = "feedloom"
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_hosts: Sequence[str] = ()
    page_log: str | None = None
    console: bool = True
    access_log: bool = False
    build_every: float | None = 600.0

    def __post_init__(self) -> None:
        if not all(_API_KEY_PATTERN.fullmatch(key) for key in self.api_keys):
            raise ConfigError("an API key needs at least 16 ASCII characters; `openssl rand -hex 24` generates one")
        if not self.api_keys and not is_loopback(self.host):
            raise ConfigError(f"host {self.host!r} is not loopback, so it needs an API key: set {API_KEY_VARIABLE}")
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"the port must be from 0 to 65535, not {self.port}")
        if self.workers < 1:
            raise ConfigError(f"workers must be at least 1, not {self.workers}")
        if self.workers > 1 and self.redis.startswith("memory:"):
            raise ConfigError("workers cannot share a memory:// store; use one worker or a Redis server")
        if self.config and os.path.exists(self.config) and not os.path.isfile(self.config):
            raise ConfigError(f"{self.config} must be a regular file, because the server reloads it")

    @property
    def url_host(self) -> str:
        """`host` as it appears in a URL: an IPv6 address is in brackets."""
        return f"[{self.host}]" if ":" in self.host else self.host


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
