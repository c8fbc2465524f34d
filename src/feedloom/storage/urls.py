"""Validation of Redis URLs. No error message contains a password or an option's value."""

import math
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import unquote_plus, urlsplit

from feedloom.errors import ConfigError, suggest_name

SCHEMES = ("redis", "rediss", "unix", "redis+cluster", "rediss+cluster", "memory")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_POSITIVE_OPTIONS = ("socket_timeout", "socket_connect_timeout", "socket_read_size", "max_connections")
_ENCODING_HINT = "percent-encode any of / ? # & @ [ ] in the user name and password"
# An unencoded delimiter in a password moves the rest of the password, and the @, into the query or fragment.
_MISPLACED_AT_SIGN = f"the Redis URL has an @ after its host; {_ENCODING_HINT}"


class RedisUrl(NamedTuple):
    scheme: str
    client_url: str  # for redis-py: without `+cluster` and `allow_eviction`
    options: dict[str, str]  # the query options in `client_url`
    allow_eviction: bool


def parse_url(url: str) -> RedisUrl:
    """Split `url` into what redis-py reads and what feedloom reads. Raises ConfigError if it is malformed."""
    scheme, separator, remainder = url.partition("://")
    if not separator or scheme not in SCHEMES:
        raise ConfigError(f"a Redis URL starts with one of {', '.join(f'{name}://' for name in SCHEMES)}")
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:  # its message quotes the URL
        raise ConfigError(f"the Redis URL has an invalid host or port; {_ENCODING_HINT}") from None
    if "@" in parts.fragment:
        raise ConfigError(_MISPLACED_AT_SIGN)
    if scheme not in ("unix", "memory") and (database := parts.path.strip("/")) and not database.isdecimal():
        raise ConfigError(f"the path of the Redis URL must be a database number; {_ENCODING_HINT}")

    options: dict[str, str] = {}
    client_fields = []
    for field in filter(None, parts.query.split("&")):
        name, separator, value = map(unquote_plus, field.partition("="))
        if not separator and any(previous.endswith("password") for previous in options):
            raise ConfigError(f"the Redis URL has an option without a value after its password; {_ENCODING_HINT}")
        options.setdefault(name, value)
        if name != "allow_eviction":
            client_fields.append(field)
    allow_eviction = _BOOLEANS.get(options.pop("allow_eviction", "false").lower())
    if allow_eviction is None:
        raise ConfigError("the Redis URL option 'allow_eviction' must be true or false")
    location = remainder.partition("#")[0].partition("?")[0]
    query = f"?{'&'.join(client_fields)}" if client_fields else ""
    return RedisUrl(
        scheme=scheme,
        client_url=f"{scheme.removesuffix('+cluster')}://{location}{query}",
        options=options,
        allow_eviction=allow_eviction,
    )


def validate_options(url: RedisUrl, supported: Collection[str]) -> None:
    """Raise ConfigError for the first option of `url` that is not in `supported`, or whose value is out of range."""
    for name, value in url.options.items():
        if name not in supported:
            if any("@" in key + text for key, text in url.options.items() if key not in supported):
                raise ConfigError(_MISPLACED_AT_SIGN)
            if name in ("ssl", "tls") or (name.startswith("ssl_") and not url.scheme.startswith("rediss")):
                hint = "the scheme rediss:// or rediss+cluster:// selects TLS"
            else:
                hint = suggest_name(name, [*supported, "allow_eviction"])
            raise ConfigError(f"a {url.scheme}:// URL has no option {name!r:.80}; {hint}")
        if name in _POSITIVE_OPTIONS and not _is_positive_number(value):
            raise ConfigError(f"the Redis URL option {name!r} must be a positive number")
        if name == "protocol" and value not in ("2", "3"):
            raise ConfigError("the Redis URL option 'protocol' must be 2 or 3")


def _is_positive_number(text: str) -> bool:
    try:
        return 0 < float(text) < math.inf
    except ValueError:
        return False
