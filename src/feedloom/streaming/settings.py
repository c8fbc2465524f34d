"""The worker's settings, and parsers for its command-line options."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from feedloom.config.types import Duration
from feedloom.errors import ConfigError
lazy from feedloom.engine import Engine

# librdkafka commits in the background and on a rebalance, but only the offsets that the consumer has stored.
REQUIRED_CONSUMER_PROPERTIES = {
    "enable.auto.commit": True,
    "enable.auto.offset.store": False,
    "enable.partition.eof": False,
}
REQUIRED_PRODUCER_PROPERTIES = {"acks": "all", "delivery.report.only.error": False}
_RESERVED_PROPERTIES = {
    *REQUIRED_CONSUMER_PROPERTIES,
    *REQUIRED_PRODUCER_PROPERTIES,
    "request.required.acks",
    "auto.commit.enable",
    "transactional.id",
}
_OBJECT_PROPERTIES = {"logger", "on_commit", "on_delivery", "default.topic.config"}  # and every name ending in _cb
_OPTION_BY_PROPERTY = {"bootstrap.servers": "--kafka", "metadata.broker.list": "--kafka", "group.id": "--group"}


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    brokers: str
    topic: str
    group: str
    dead_letter_topic: str
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)  # may contain a password

    def __post_init__(self) -> None:
        for name in (self.topic, self.dead_letter_topic):
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
                raise ConfigError(f"{name!r} is not a valid topic name; use 1 to 249 letters, digits, '.', '_' and '-'")
        if self.topic == self.dead_letter_topic:
            raise ConfigError(f"--dead-letters and --topic are both {self.topic!r}, so an invalid message would loop")
        for name in self.properties:
            if name in _OPTION_BY_PROPERTY:
                raise ConfigError(f"pass the Kafka property {name} as {_OPTION_BY_PROPERTY[name]}")
            if name in _RESERVED_PROPERTIES:
                raise ConfigError(f"the Kafka property {name} is reserved: at-least-once delivery depends on it")
            if name in _OBJECT_PROPERTIES or name.endswith("_cb"):
                raise ConfigError(f"the Kafka property {name} takes a Python object, so it cannot be set in a file")

    def make_client_config(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the librdkafka configuration for one client. The user's `properties` override `defaults`."""
        return {
            "client.id": "feedloom",
            "log_level": 3,  # suppresses warnings about properties that apply to another type of client
            **defaults,
            **self.properties,
            "bootstrap.servers": self.brokers,
        }


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    redis_url: str = field(repr=False)
    config_path: str | None = None
    namespace: str = "feedloom"
    build_interval_seconds: float | None = 600.0
    refit_interval_seconds: float | None = None
    refit_arguments: Sequence[str] = field(default=(), repr=False)  # of `feedloom refit`; may contain a password
    metrics_address: tuple[str, int] | None = None
    stream: StreamSettings | None = None

    def __post_init__(self) -> None:
        if self.redis_url.startswith("memory:"):
            raise ConfigError("the worker needs a Redis server, because memory:// is private to one process")
        if self.build_interval_seconds is None and self.refit_interval_seconds is None and self.stream is None:
            raise ConfigError("with --build-every never and no --kafka, the worker has nothing to do")
        if self.refit_interval_seconds is None and self.refit_arguments:
            raise ConfigError("--refit-options needs --refit-every")
        if self.refit_interval_seconds is not None and self.config_path:
            raise ConfigError("--refit-every changes the deployed configuration, so deploy yours and omit --config")
        path = self.config_path
        if path and os.path.exists(path) and not os.path.isfile(path):
            raise ConfigError(f"--config {path} must be a regular file, because the worker reloads it")

    def create_engine(self) -> Engine:
        return Engine(self.redis_url, config=self.config_path, namespace=self.namespace)


def parse_build_interval(text: str) -> float | None:
    return parse_interval(text, "--build-every")


def parse_interval(text: str, option: str) -> float | None:
    """Return the value of `option` in seconds, or None for "never"."""
    if text == "never":
        return None
    try:
        seconds: float = TypeAdapter(Duration).validate_python(text)
    except ValidationError:
        raise ConfigError(f"{option} takes a duration such as 90s, 10m or 6h, or never; not {text!r}") from None
    return seconds


def parse_metrics_address(text: str) -> tuple[str, int]:
    """Return the host and port in the value of --metrics. The default host is 127.0.0.1."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) <= 65535):
        raise ConfigError(f"--metrics takes PORT or HOST:PORT, with a port from 1 to 65535; not {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def read_properties(path: str) -> dict[str, str]:
    """Return the NAME=VALUE pairs in a file, skipping blank lines and # comments."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    properties = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            name, separator, value = line.partition("=")
            if not separator:  # the error omits the line, which may be a password
                raise ConfigError(f"{path}, line {line_number}: write a property as NAME=VALUE")
            properties[name.strip()] = value.strip()
    return properties
