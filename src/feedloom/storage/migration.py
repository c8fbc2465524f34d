"""Checks a namespace's stored format, and converts format 1 to the current format on its first read or write.

The format marker goes from `1` through `2-migrating-N`, where N is the number of completed steps, to `2`. An older
process refuses every marker but the first. A current process that finds an unfinished migration continues it.
"""

import logging
import time
from collections.abc import Callable
from functools import partial

from feedloom.errors import StorageError
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.digest_sets import convert_chunked_sets
from feedloom.storage.documents import VersionedHash, scan_documents
from feedloom.storage.events import ERASED_AT_FIELD, get_erasure_time
from feedloom.storage.keys import FORMAT, FORMAT_MARKER, PARTITION_COUNT, Keyspace
from feedloom.storage.label_migration import repack_item_records
from feedloom.storage.outbox_migration import rewrite_outboxes
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Script, Steps, Wait
from feedloom.storage.users import BLOCKED_BY_FIELD, BLOCKS_FIELD, FOLLOWS_FIELD

FORMAT_CHECK_SECONDS = 1.0  # how long a writer caches its format check


def _copy_erasure_times(keys: Keyspace) -> Steps[None]:
    """Copy each forgotten user's erasure time to the catalogue's slot, where an item write can check it atomically."""
    store = CatalogueStore(keys)

    def copy_batch(documents: list[VersionedHash]) -> Steps[None]:
        return store.mark_forgotten(
            {user.user_digest: get_erasure_time(user) for user in documents if ERASED_AT_FIELD in user.fields}
        )

    for partition in range(PARTITION_COUNT):
        yield from scan_documents(keys, partition, copy_batch)


def _convert_digest_sets(keys: Keyspace) -> Steps[None]:
    """Convert the follows and blocks that take several chunks to tries."""
    convert_batch = partial(convert_chunked_sets, fields=(FOLLOWS_FIELD, BLOCKS_FIELD, BLOCKED_BY_FIELD))
    for partition in range(PARTITION_COUNT):
        yield from scan_documents(keys, partition, convert_batch)


# Append new steps. A step must be idempotent, and safe to run in several processes at once, even after another
# process has finished the migration and resumed writing. It must not call `prepare_read` or `prepare_write`.
MIGRATION_STEPS: list[Callable[[Keyspace], Steps[None]]] = [
    rewrite_outboxes,
    repack_item_records,  # with the erasure times, its writes could replace records with tombstones
    _copy_erasure_times,
    _convert_digest_sets,
]

_SET_MARKER = Script("set_format")
_logger = logging.getLogger("feedloom")


def ensure_format(keys: Keyspace, marker: bytes | None) -> Steps[None]:
    """Migrate the namespace if its format `marker` is older than FORMAT. Raises StorageError if it is newer."""
    if marker is not None and marker != FORMAT_MARKER:
        yield from migrate_namespace(keys, marker)


def prepare_read(keys: Keyspace) -> Steps[None]:
    """Read the namespace's format marker, and apply `ensure_format` to it."""
    (marker,) = yield [("GET", keys.format_key)]
    yield from ensure_format(keys, marker)


def prepare_write(keys: Keyspace) -> Steps[None]:
    """Like `prepare_read`, but it sets the marker of a new namespace, and is cached for FORMAT_CHECK_SECONDS."""
    if time.monotonic() - keys.format_check_time > FORMAT_CHECK_SECONDS:
        (marker,) = yield [("SET", keys.format_key, FORMAT, "NX", "GET")]
        yield from ensure_format(keys, marker)
        keys.format_check_time = time.monotonic()
        keys.saved_types = set()


def migrate_namespace(keys: Keyspace, marker: bytes | None) -> Steps[None]:
    """Run the steps that remain after `marker`. Raises StorageError, with no write, if `marker` is a newer format's."""
    markers = [b"1", *(b"%d-migrating-%d" % (FORMAT, count) for count in range(len(MIGRATION_STEPS))), FORMAT_MARKER]
    script_keys = [keys.format_key, keys.shared_prefix + "builder", keys.shared_prefix + "last-builder"]
    has_waited = False
    while marker is not None and marker != FORMAT_MARKER:
        if marker not in markers:
            raise StorageError(
                f"namespace {keys.namespace!r} is stored in format {marker.decode(errors='replace')}, "
                f"and this feedloom reads format {FORMAT}; upgrade feedloom"
            )
        yield OFFLOAD_TO_THREAD
        if index := markers.index(marker):
            if not has_waited:  # older writers cache their format check for this long
                yield Wait(futures=(), seconds=FORMAT_CHECK_SECONDS)
                has_waited = True
            _logger.info("migrating namespace %r to format %d: step %d", keys.namespace, FORMAT, index)
            yield from MIGRATION_STEPS[index - 1](keys)
        (marker,) = yield [_SET_MARKER(script_keys, [marker, markers[index + 1]])]
