"""uvicorn's HTTP protocol, but it sends a response's head and body with one system call and in one TCP segment."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEAD_PREFIX = b"HTTP/1.1 200 "


class CoalescingTransport:
    """Holds the head of a successful response until the next write, or else until the event loop's next iteration."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._head = b""
        self.is_closing = transport.is_closing  # called for each response, and `__getattr__` is slow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head:
            head = self._head
            self._head = b""
            self._transport.writelines((head, data))
        elif data.startswith(_HEAD_PREFIX):
            self._head = data
            self._loop.call_soon(self._flush_head)
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush_head()
        self._transport.close()

    def _flush_head(self) -> None:
        if self._head and not self._transport.is_closing():
            self._transport.write(self._head)
        self._head = b""


class CoalescingProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, CoalescingTransport(transport)))
