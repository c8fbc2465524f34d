"""Server statistics and key scans, for `doctor` and `export`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

from feedloom.errors import StorageError
from feedloom.storage import generations
from feedloom.storage.baskets import BasketStore
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.deployments import DeploymentStore
from feedloom.storage.documents import (
    EXPOSURE_DOCUMENT,
    FEEDBACK_DOCUMENT,
    IDEMPOTENCY_DOCUMENT,
    SEGMENTS_SUFFIX,
    USER_DOCUMENT,
    get_event_count_log,
    get_outbox,
    get_user_set_key,
)
from feedloom.storage.executor import RedisExecutor
from feedloom.storage.item_totals import ItemTotalStore
from feedloom.storage.keys import PARTITION_COUNT, Keyspace, UserDigest
from feedloom.storage.pages import PAGES, PageStore, get_feedback_log
from feedloom.storage.retry import Node
from feedloom.storage.steps import ErrorTolerantBatch, parse_map_reply

SAMPLE_SIZE = 100_000  # the keys of each server from which the size of per-user data is estimated
# The names of the memory categories are keys in the JSON output of `feedloom doctor`.
USER_DATA = "events and ties"
OUTBOXES = "events since the build"
_CATEGORIES_BY_KEY_KIND = {
    USER_DOCUMENT: USER_DATA,
    USER_DOCUMENT + SEGMENTS_SUFFIX: USER_DATA,
    EXPOSURE_DOCUMENT: "exposure",
    IDEMPOTENCY_DOCUMENT: "receipts",
    "followers": "followers",
    PAGES: "served pages",
    FEEDBACK_DOCUMENT: "impressions",
    FEEDBACK_DOCUMENT + SEGMENTS_SUFFIX: "impressions",
}
_BATCH_SIZE = 1000


class MemoryUsage(NamedTuple):
    """The keys and bytes of a namespace, by category."""

    key_counts: Counter[str]
    byte_counts: Counter[str]
    is_exact: bool  # False if the per-user categories were estimated from a sample of the keys


def read_server_info(executor: RedisExecutor, node: Node) -> dict[str, str]:
    """Return the fields of INFO, plus `save` and `time`. The fields of a command that `node` denies are omitted."""
    info, save, time = executor.send_to(node, [("INFO",), ("CONFIG", "GET", "save"), ("TIME",)])
    lines = [] if isinstance(info, Exception) else info.decode(errors="replace").splitlines()
    fields = dict(line.split(":", 1) for line in lines if ":" in line)
    if not isinstance(save, Exception):
        fields |= {name.decode(): value.decode() for name, value in parse_map_reply(save).items()}
    if not isinstance(time, Exception):
        fields["time"] = time[0].decode()
    return fields


def scan_users(executor: RedisExecutor, keys: Keyspace, kind: str) -> Iterator[list[UserDigest]]:
    """Yield batches of the users who have a document of `kind`. Each user appears at least once."""
    topology = _read_topology(executor)
    for node in topology:
        for batch in filter(None, _scan_keys(executor, node, f"{keys.prefix}{{*}}:{kind}:*")):
            yield [bytes.fromhex(key.rpartition(b":")[2].decode()) for key in batch]
    if _read_topology(executor) != topology:
        raise StorageError("a server restarted, or slots moved, so some keys may have been missed; run it again")


def measure_memory(executor: RedisExecutor, keys: Keyspace) -> MemoryUsage:
    """Return the memory usage of the namespace `keys`."""
    key_counts: defaultdict[str, float] = defaultdict(float)
    byte_counts: defaultdict[str, float] = defaultdict(float)
    is_exact = True

    def add_keys(categorised_keys: list[tuple[str, Any]], element_samples: int, scale: float) -> None:
        for batch in batched(categorised_keys, _BATCH_SIZE):
            commands = ErrorTolerantBatch(("MEMORY", "USAGE", key, "SAMPLES", element_samples) for _, key in batch)
            for (category, _), reply in zip(batch, executor.send(commands), strict=True):
                key_counts[category] += 0 if reply is None else scale
                byte_counts[category] += reply * scale if isinstance(reply, int) else 0

    shared_keys = [(category, key) for category, names in _list_shared_keys(executor, keys).items() for key in names]
    add_keys(shared_keys, element_samples=2000, scale=1)
    for node in executor.list_primaries():
        sampled_keys: set[bytes] = set()
        scale = 1.0
        for batch in _scan_keys(executor, node, "*"):
            sampled_keys.update(batch)
            if len(sampled_keys) >= SAMPLE_SIZE:
                scale = _send_command(executor, node, "DBSIZE") / len(sampled_keys)
                is_exact = False
                break
        user_keys = [
            (category, key)
            for key in sampled_keys
            if key.startswith(keys.prefix.encode())
            and (category := _CATEGORIES_BY_KEY_KIND.get(key.split(b":")[3].decode()))
        ]
        add_keys(user_keys, element_samples=100, scale=scale)
    return MemoryUsage(
        key_counts=Counter({category: round(count) for category, count in key_counts.items()}),
        byte_counts=Counter({category: round(count) for category, count in byte_counts.items()}),
        is_exact=is_exact,
    )


def _list_shared_keys(executor: RedisExecutor, keys: Keyspace) -> dict[str, list[str]]:
    """Return the keys that do not belong to one user, by category."""
    items = CatalogueStore(keys)
    baskets = BasketStore(keys)
    reader = generations.GenerationReader(keys)
    (names,) = executor.send([("SMEMBERS", reader.registry_key)])
    generation_keys = [
        reader.get_shard_key(name.decode(), index) for name in names for index in range(generations.SHARDS)
    ]
    feedback_rosters = [
        key.decode() for names in PageStore(keys).partition_keys for key in (names.users, names.metadata)
    ]
    return {
        "items": items.shards,
        "baskets": baskets.shards,
        "neighbours and counts": generation_keys,
        OUTBOXES: [
            get_log(keys, partition).stream
            for get_log in (get_outbox, get_event_count_log, get_feedback_log)
            for partition in range(PARTITION_COUNT)
        ],
        "item totals": ItemTotalStore(keys).shards,
        "deployments": executor.run(DeploymentStore(keys).list_keys()),
        "change logs": [items.log.stream, baskets.log.stream],
        "rosters": [get_user_set_key(keys, partition) for partition in range(PARTITION_COUNT)] + feedback_rosters,
    }


def _scan_keys(executor: RedisExecutor, node: Node, pattern: str) -> Iterator[list[bytes]]:
    """Yield batches, which may be empty, of the keys on `node` that match the glob `pattern`."""
    cursor = None
    while cursor != b"0":
        cursor, batch = _send_command(executor, node, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", _BATCH_SIZE)
        yield batch


def _read_topology(executor: RedisExecutor) -> dict[Node, object]:
    """Return each primary's run id and slots. A scan is complete only if they do not change."""
    topology: dict[Node, object] = {}
    for node in executor.list_primaries():
        lines = _send_command(executor, node, "CLUSTER", "NODES").splitlines() if executor.is_cluster else []
        slot_ranges = [word for line in lines if b"myself" in line for word in line.split()[8:]]
        if any(slot_range.startswith(b"[") for slot_range in slot_ranges):
            raise StorageError("slots are moving between nodes, so some keys could be missed; run it afterwards")
        topology[node] = (read_server_info(executor, node).get("run_id"), slot_ranges)
    return topology


def _send_command(executor: RedisExecutor, node: Node, *command: object) -> Any:
    """Return the reply of `node` to `command`. Raises StorageError if the command is rejected."""
    (reply,) = executor.send_to(node, [command])
    if isinstance(reply, Exception):
        raise StorageError(f"Redis failed {command[0]}: {reply}") from reply
    return reply
