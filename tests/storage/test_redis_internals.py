"""Each undocumented part of redis-py that feedloom uses still behaves as assumed."""

import asyncio
import gc
import warnings

import pytest
import redis.asyncio

from feedloom.storage.redis_internals import detach_stream, get_cluster_node, get_slot_owner, refresh_topology
from tests.servers import HOST, SLOT_COUNT


def assert_topology(client, cluster):
    for slot in (0, SLOT_COUNT // 2, SLOT_COUNT - 1):
        address = HOST, cluster.get_slot_owner(slot).port
        assert get_slot_owner(client, slot) == address
        assert get_cluster_node(client, address) is client.get_node(*address)
    with pytest.raises(redis.ConnectionError):
        get_cluster_node(client, None)


@pytest.mark.servers
def test_blocking_cluster_client(cluster, server):
    with redis.RedisCluster(HOST, cluster.nodes[0].port) as client:
        assert_topology(client, cluster)
        unlisted_node = get_cluster_node(client, (HOST, server.port))
        assert client.get_node(HOST, server.port) is unlisted_node
        assert client.get_redis_connection(unlisted_node).ping()
        refresh_topology(client)
        assert client.get_node(HOST, server.port) is None


@pytest.mark.servers
def test_asyncio_cluster_client(cluster, server):
    async def check_client():
        client = redis.asyncio.RedisCluster(HOST, cluster.nodes[0].port)
        assert get_slot_owner(client, 0) is None
        await refresh_topology(client)
        assert_topology(client, cluster)
        unlisted_node = get_cluster_node(client, (HOST, server.port))
        assert client.get_node(HOST, server.port) is unlisted_node
        assert await unlisted_node.execute_command("PING")
        await client.aclose()

    asyncio.run(check_client())


def test_detached_connection_is_collected_without_using_its_event_loop(server):
    connection = redis.asyncio.Connection(host=HOST, port=server.port)
    asyncio.run(connection.connect())
    with warnings.catch_warnings(record=True, action="always") as caught:
        detach_stream(connection)
        assert not connection.is_connected
        del connection
        gc.collect()
    messages = [str(warning.message) for warning in caught]
    assert not [message for message in messages if "unclosed Connection" in message and str(server.port) in message]
