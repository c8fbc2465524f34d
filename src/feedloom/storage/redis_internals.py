"""Every use of an undocumented part of redis-py, with its reason. pyproject.toml bounds redis-py's version.

The executors route commands themselves, so they need the cluster client's `nodes_manager`: the documented cluster
pipeline decodes replies and retries on its own, and it cannot run a callback between the write and the read.
"""

from typing import Any

import redis
from redis.exceptions import ConnectionError

from feedloom.storage.retry import Node


def refresh_topology(client: Any) -> Any:
    """Reload a cluster client's slot map. Returns an awaitable if `client` is an asyncio client.

    The blocking client has no public method for this, and the asyncio client's `initialize` runs only once.
    """
    return client.nodes_manager.initialize()


def get_slot_owner(client: Any, slot: int) -> Node:
    """Return the address of the primary of `slot` in the client's slot map, or None if the map has none.

    The public `get_node_from_key` raises for an unmapped slot, and hashes the key in Python on every call.
    """
    nodes = client.nodes_manager.slots_cache.get(slot)
    return (nodes[0].host, nodes[0].port) if nodes else None


def get_cluster_node(client: Any, node: Node) -> Any:
    """Return the client's `ClusterNode` for the address `node`, and register one if the client has none.

    An ASK redirect can name a node that is importing its first slot. No slot map lists that node, and the client has
    no public method that adds one.
    """
    if node is None:
        raise ConnectionError("no known node of the cluster serves this key")
    if (cluster_node := client.get_node(*node)) is not None:
        return cluster_node
    manager = client.nodes_manager
    address = manager.remap_host_port(*node)
    if (cluster_node := client.get_node(*address)) is None:
        options = {} if isinstance(client, redis.RedisCluster) else manager.connection_kwargs
        cluster_node = type(manager.default_node)(*address, **options)
        manager.nodes_cache = {**manager.nodes_cache, cluster_node.name: cluster_node}  # the client closes these
    return cluster_node


def detach_stream(connection: Any) -> None:
    """Drop the stream of an asyncio connection whose event loop has ended.

    `disconnect` and the connection's finalizer both call into that loop, which raises RuntimeError once it is closed.
    """
    connection._writer = None
