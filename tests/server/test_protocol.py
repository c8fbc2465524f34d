import asyncio
from unittest.mock import Mock, call

import pytest

from feedloom.server.protocol import CoalescingTransport

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.mark.parametrize(
    ("chunks", "is_closed", "expected_calls"),
    [
        (
            [HEAD, b"a", b"b", HEAD, b"c"],
            False,
            [call.writelines((HEAD, b"a")), call.write(b"b"), call.writelines((HEAD, b"c"))],
        ),
        ([HEAD], False, [call.write(HEAD)]),
        ([HEAD], True, [call.write(HEAD), call.close()]),
    ],
)
def test_a_head_is_sent_with_its_body_and_is_never_lost(chunks, is_closed, expected_calls):
    socket_transport = Mock(is_closing=lambda: False)

    async def write_chunks():
        transport = CoalescingTransport(socket_transport)
        for chunk in chunks:
            transport.write(chunk)
        if is_closed:
            transport.close()
        await asyncio.sleep(0)

    asyncio.run(write_chunks())
    assert socket_transport.mock_calls == expected_calls
