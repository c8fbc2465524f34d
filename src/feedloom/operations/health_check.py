"""Health checks of the Redis servers' settings and of a namespace's state."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from feedloom.builder.blend_artifact import BLENDS, decode_models
from feedloom.engine import Engine
from feedloom.operations.deployments import check_deployment
from feedloom.ranking.blend_summary import BlendSummary
from feedloom.storage.array_encoding import decode_arrays
from feedloom.storage.change_log import START_POSITION
from feedloom.storage.documents import USER_DOCUMENT, get_outbox, get_user_set_key
from feedloom.storage.events import read_type_names
from feedloom.storage.eviction import suspend_eviction_check
from feedloom.storage.generations import GenerationManifest, GenerationReader
from feedloom.storage.inspection import OUTBOXES, SAMPLE_SIZE, USER_DATA, measure_memory, read_server_info
from feedloom.storage.keys import PARTITION_COUNT
from feedloom.storage.migration import prepare_read

STALE_BUILD_SECONDS = 86400  # applies only while events are pending
MEMORY_WARNING_FRACTION = 0.8  # of maxmemory
MEMORY_PROBLEM_FRACTION = 0.95
MAX_CLOCK_SKEW_SECONDS = 5
MAX_BACKLOG_BYTES = 256 << 20  # of events since the build, which every starting process reads
Level = Literal["problem", "warning", "ok"]
CheckResults = Iterator[tuple[Level, str, str]]  # level, check name, message


@dataclass(frozen=True)
class Finding:
    """The result of one check. A "problem" loses data or stops feeds; a "warning" may become a problem."""

    level: Level
    check: str
    message: str
    server: str = ""  # host:port, on a cluster


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    memory: dict[str, dict[str, int]]  # the keys and bytes of each index
    sampled: bool  # whether the size of user data was estimated from a sample of the keys

    @property
    def healthy(self) -> bool:
        return all(finding.level != "problem" for finding in self.findings)


@suspend_eviction_check()
def examine(engine: Engine) -> Report:
    """Run all health checks and measure memory use. It writes nothing."""
    executor = engine.executor
    keys = engine.service.runtime.keys
    findings = []
    executor.run(prepare_read(keys))
    executor.run(engine.service.follower.update(report=False))
    for node in executor.list_primaries():
        server = f"{node[0]}:{node[1]}" if node else ""
        findings += [Finding(*result, server) for result in _check_server(read_server_info(executor, node))]
    key_counts, byte_counts, is_exact = measure_memory(executor, keys)
    findings += [Finding(*result) for result in _check_namespace(engine, key_counts, byte_counts, is_exact)]
    findings += [Finding(*result) for result in check_deployment(engine)]
    memory = {
        index: {"keys": key_counts[index], "bytes": size}
        for index, size in byte_counts.most_common()
        if key_counts[index]
    }
    return Report(findings=findings, memory=memory, sampled=not is_exact)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    return f"{size:,.0f} B" if unit == "B" else f"{size:,.1f} {unit}"


def _check_server(info: dict[str, str]) -> CheckResults:
    if "redis_version" not in info:
        yield "warning", "server", "It does not answer INFO, so its eviction and persistence were not checked."
        return
    name = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    if int(info["redis_version"].partition(".")[0]) < 7:
        yield "problem", "server", f"{name} is too old: feedloom needs Redis 7 or later, or Valkey."
    elif info.get("role") == "slave":
        yield "problem", "server", "It is a replica, and serving a page writes. Connect to the primary."
    else:
        yield "ok", "server", f"{name}; replicas connected: {info.get('connected_slaves', 0)}."
    yield from _check_memory(info)
    yield from _check_persistence(info)
    if abs(skew := int(info.get("time", time.time())) - time.time()) > MAX_CLOCK_SKEW_SECONDS:
        yield "warning", "clock", f"Its clock and this machine's differ by {abs(skew):,.0f} s. One of them is wrong."


def _check_memory(info: dict[str, str]) -> CheckResults:
    used_bytes, max_bytes, evicted_count = (
        int(info.get(field, 0)) for field in ("used_memory", "maxmemory", "evicted_keys")
    )
    policy = info.get("maxmemory_policy", "noeviction")
    remedy = "Set maxmemory-policy noeviction."
    if policy == "noeviction":
        yield "ok", "eviction", "The policy is noeviction."
    else:
        loss = "source data" if policy.startswith("allkeys") else "exposure filters, so that users see items again"
        level: Level = "problem" if max_bytes else "warning"
        yield level, "eviction", f"On reaching maxmemory, the policy {policy} deletes {loss}. {remedy}"
    if evicted_count:
        yield (
            "problem",
            "eviction",
            f"It has evicted {evicted_count:,} keys. If any were feedloom's, restore an export.",
        )
    usage = f"It uses {format_bytes(used_bytes)}" + (
        f" of {format_bytes(max_bytes)}" if max_bytes else ", and has no maxmemory"
    )
    if max_bytes and used_bytes > MEMORY_WARNING_FRACTION * max_bytes:
        level = "problem" if used_bytes > MEMORY_PROBLEM_FRACTION * max_bytes else "warning"
        yield level, "memory", f"{usage}, and a build needs memory for a second copy of the neighbours. Add memory."
    else:
        yield "ok", "memory", f"{usage}."


def _check_persistence(info: dict[str, str]) -> CheckResults:
    remedy = "Set appendonly yes."
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield "problem", "persistence", "Its last write to disk failed, so it may refuse writes. See its log."
    elif info.get("aof_enabled") == "1":
        yield "ok", "persistence", "The append-only file is on."
    elif "save" not in info:
        yield "warning", "persistence", f"The append-only file is off, and CONFIG does not report snapshots. {remedy}"
    elif info["save"]:
        yield "warning", "persistence", f"A crash loses everything since the last snapshot. {remedy}"
    else:
        yield "problem", "persistence", f"It keeps nothing on disk, so a restart loses all data. {remedy}"


def _check_namespace(
    engine: Engine, key_counts: Counter[str], byte_counts: Counter[str], is_exact: bool
) -> CheckResults:
    runtime = engine.service.runtime
    executor = engine.executor
    if not key_counts.total():
        yield "warning", "namespace", f"There is nothing in {runtime.keys.namespace!r}. Is that the right name?"
        return
    indexed_count = sum(
        executor.send([("SCARD", get_user_set_key(runtime.keys, partition)) for partition in range(PARTITION_COUNT)])
    )
    # Users are added and deleted during the scan, and a sampled count is noisy, so allow a tolerance.
    if abs(indexed_count - key_counts[USER_DATA]) > indexed_count * (0.02 if is_exact else 0.5) + (
        10 if is_exact else 1e5
    ):
        detail = f"{indexed_count:,} users are listed and {key_counts[USER_DATA]:,} are stored"
        yield "problem", "namespace", f"Keys are missing: {detail}. Restore an export into a new namespace."
    elif missing_count := _count_missing_users(engine):
        detail = f"the documents of at least {missing_count:,} of {indexed_count:,} users are gone"
        yield "problem", "namespace", f"Keys are missing: {detail}. Restore an export into a new namespace."
    stored_types = set(executor.run(read_type_names(runtime.keys)).values())
    if unknown_types := ", ".join(sorted(stored_types - set(runtime.compiled_config.type_codes))):
        yield "warning", "event types", f"These are stored but not configured, and have weight 0: {unknown_types}."
    yield from _check_build(engine, byte_counts[OUTBOXES])


def _count_missing_users(engine: Engine) -> int:
    """Count the users, in a sample of each partition's user set, who have no document.

    Membership is checked again, because a concurrent deletion removes both.
    """
    keys = engine.service.runtime.keys
    send = engine.executor.send
    missing_count = 0
    for partition in range(PARTITION_COUNT):
        (sample,) = send([("SRANDMEMBER", get_user_set_key(keys, partition), SAMPLE_SIZE // PARTITION_COUNT)])
        if sample:
            exists_flags = send([("EXISTS", keys.get_user_key(user_digest, USER_DOCUMENT)) for user_digest in sample])
            if absent := [user_digest for user_digest, exists in zip(sample, exists_flags, strict=True) if not exists]:
                missing_count += sum(send([("SMISMEMBER", get_user_set_key(keys, partition), *absent)])[0])
    return missing_count


def _check_blends(engine: Engine, manifest: GenerationManifest) -> CheckResults:
    """Report the values of each blend that the last build stored."""
    if BLENDS not in manifest.array_chunks:
        return
    chunks = engine.executor.run(GenerationReader(engine.service.runtime.keys).read_array_chunks(manifest, BLENDS))
    try:
        models = decode_models(decode_arrays(chunks))
    except ValueError:
        yield "problem", "blend", "The learned blend is unreadable, so pages use fixed weights. Run `feedloom build`."
        return
    if not models:
        yield "ok", "blend", "There are too few recent events to learn from, so pages use fixed weights."
    for model in models:
        yield "ok", "blend", BlendSummary.from_model(model).format_message()


def _check_build(engine: Engine, backlog_bytes: int) -> CheckResults:
    """Check that a build exists and is recent, and that the event backlog is small."""
    runtime = engine.service.runtime
    remedy = "Run `feedloom build`, or keep `feedloom worker` running."
    manifest = engine.executor.run(GenerationReader(runtime.keys).read_manifest())
    heads = engine.executor.send(
        [("GET", get_outbox(runtime.keys, partition).head) for partition in range(PARTITION_COUNT)]
    )
    has_pending_events = [(head or START_POSITION).decode() for head in heads] != manifest.offsets
    hours = max(runtime.now() - manifest.built, 0) / 3600
    summary = (
        f"Built {hours:,.1f} hours ago, and {'events have' if has_pending_events else 'no event has'} arrived since."
    )
    if not manifest.name:
        yield "warning", "neighbours", f"There has been no build, so no item has neighbours. {remedy}"
    elif not manifest.built and not manifest.profile:
        yield "problem", "neighbours", f"The last build's keys are gone, and with them the counts. {remedy}"
    elif has_pending_events and hours * 3600 > STALE_BUILD_SECONDS:
        yield "warning", "neighbours", f"{summary} {remedy}"
    else:
        yield "ok", "neighbours", summary
    for name, error in manifest.artifact_errors.items():
        yield "problem", "artifacts", f"The last build lacks the artifact {name!r}: {error}."
    yield from _check_blends(engine, manifest)
    if backlog_bytes > MAX_BACKLOG_BYTES:
        yield (
            "warning",
            "backlog",
            f"Each starting process reads {format_bytes(backlog_bytes)} of unbuilt events. {remedy}",
        )
