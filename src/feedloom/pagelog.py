"""Logs served pages as rows that `feedloom import`, `replay` and `fit` read as events."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii
from typing import Protocol

from feedloom.config.schema import IMPRESSION, SERVED
from feedloom.errors import ConfigError

_APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


class _ServedEntry(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def sources(self) -> Mapping[str, float]: ...


class _ServedPage(Protocol):
    """The attributes of `feedloom.Page` that are logged."""

    user: str | None
    surface: str
    variant: str | None
    time: float
    peek: bool
    repeated: bool
    request_id: str | None
    config_version: str | None
    is_variant_forced: bool
    _exposure: str

    @property
    def entries(self) -> Sequence[_ServedEntry]: ...


class PageLog:
    """An observer that appends one JSON line for each served item: `Engine(url, observers=[PageLog(path)])`.

    The path may hold strftime codes, as in "pages-%Y-%m-%d.jsonl", which take the page's time in UTC. A page is one
    append to a file that is opened for it, so threads and processes can share a path on a local disk, and the file
    can be moved away at any time. Peeks, anonymous pages and pages repeated for a request id are omitted.

    A row's type is "impression" where the surface's `exposure` is "served". Elsewhere it is "served", which
    importing ignores.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._directory, self._name_pattern = os.path.split(os.path.abspath(path))
        target = self._format_path(time.time())
        if not os.path.isdir(self._directory):
            raise ConfigError(f"cannot log pages to {path}: there is no directory {self._directory}")
        if os.path.isdir(target) or not os.access(target if os.path.exists(target) else self._directory, os.W_OK):
            raise ConfigError(f"cannot log pages to {path}: it is not a writable file")

    def __call__(self, page: _ServedPage) -> None:
        if page.peek or page.repeated or page.user is None or not page.entries:
            return
        event_type = IMPRESSION if page._exposure == "served" else SERVED
        page_fields = {
            "user": page.user,
            "type": event_type,
            "time": round(page.time * 1000) / 1000,
            "surface": page.surface,
            "variant": page.variant,
            "request_id": page.request_id,
            "config_version": page.config_version,
        }
        if page.is_variant_forced:
            page_fields["is_variant_forced"] = True
        prefix = json.dumps(page_fields, separators=(",", ":")).removesuffix("}")
        lines = [
            f'{prefix},"item":{encode_basestring_ascii(entry.id)},"position":{position},'
            f'"sources":[{",".join(map(encode_basestring_ascii, entry.sources))}]}}\n'
            for position, entry in enumerate(page.entries, 1)
        ]
        self._append_lines(self._format_path(page.time), "".join(lines).encode())

    def _format_path(self, timestamp: float) -> str:
        return os.path.join(self._directory, time.strftime(self._name_pattern, time.gmtime(timestamp)))

    @staticmethod
    def _append_lines(path: str, lines: bytes) -> None:
        descriptor = os.open(path, _APPEND_FLAGS, 0o640)
        try:
            if os.write(descriptor, lines) < len(lines):
                raise OSError(f"short write to {path}, which now ends in an incomplete line; the disk may be full")
        finally:
            os.close(descriptor)
