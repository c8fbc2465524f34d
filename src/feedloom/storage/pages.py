"""Served pages. Each user has a sorted set of page blocks by time, and each block is also in a feedback log."""

import json
from collections.abc import Sequence
from hashlib import blake2b
from itertools import batched, chain
from typing import Any, NamedTuple

from feedloom.storage.change_log import ChangeLog, create_token
from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, make_document_arguments
from feedloom.storage.feedback_rows import BLOCK_HEADER, LAYOUT_ID_MASK, retract_page
from feedloom.storage.keys import Keyspace, UserDigest, get_partition
from feedloom.storage.stamps import TIME_SHIFT
from feedloom.storage.steps import Command, Script, Steps, parse_map_reply

PAGES = "p"  # the kind of key
RECENT_PAGES_FIELD = b"p"  # of the exposure document: the latest page blocks, newest first; the last may be truncated
RECENT_PAGES_BYTES = 2040  # ten pages of 20 items
TTL_FACTOR = 2  # the TTL of feedback keys, in retention periods; a build normally deletes their rows first
TTL_FIELD = b"ttl"  # of a partition's metadata: the TTL in seconds that the latest writer gave feedback keys
# These bytes of a block are its layout id, and its time in units of 2^19 ms (about 9 minutes).
_REGISTRATION_BYTES = slice(5, 12)
_DELETE_BATCH_SIZE = 256
_DELETE_PAGES = Script("append_log", "append_page", "delete_pages")


Traffic = tuple[tuple[str, float], ...]  # each variant of a surface, in the configured order, and its relative traffic


class PageLayout(NamedTuple):
    """The names that many pages share. A block stores their id."""

    surface: str
    variant: str | None
    experiment: str | None
    traffic: Traffic
    sources: tuple[str, ...]

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> PageLayout:
        """Return the layout whose JSON form is `values`."""
        surface, variant, experiment, traffic, sources = values
        return cls(surface, variant, experiment, tuple(map(tuple, traffic)), tuple(sources))

    def encode(self) -> EncodedLayout:
        text = json.dumps(self, separators=(",", ":")).encode()
        layout_id = int.from_bytes(blake2b(text, digest_size=4).digest(), "little")
        return EncodedLayout(id=layout_id, field=b"%d" % layout_id, text=text)


class EncodedLayout(NamedTuple):
    id: int
    field: bytes  # in a partition's metadata
    text: bytes


class PartitionKeys(NamedTuple):
    """The feedback keys of one partition, in the order in which scripts take them."""

    log: bytes
    head: bytes
    users: bytes  # a set of the users who have pages or a feedback document
    metadata: bytes  # a hash of layouts by id, and TTL_FIELD


def get_feedback_log(keys: Keyspace, partition: int) -> ChangeLog:
    """Return the log of the feedback rows that were added or retracted in `partition`."""
    return ChangeLog(keys.partition_prefixes[partition] + "feedback")


def get_page_time(block: bytes) -> int:
    """Return the Unix milliseconds at which the page was served."""
    milliseconds: int = BLOCK_HEADER.unpack_from(block)[0] >> TIME_SHIFT
    return milliseconds


def get_page_order(block: bytes) -> tuple[int, int]:
    """Return the page's time and nonce, which sort pages in the order of serving."""
    stamp, owner = BLOCK_HEADER.unpack_from(block)
    return stamp >> TIME_SHIFT, owner >> 32


def get_layout_id(block: bytes) -> int:
    layout_id: int = BLOCK_HEADER.unpack_from(block)[1] & LAYOUT_ID_MASK
    return layout_id


def _remove_page_keys(command: Command) -> Command:
    """Return the `_COMMIT_PAGE` command with only the keys of its documents, so that it does not store the page."""
    name, script, key_count, *rest = command
    arguments = rest[key_count:]
    document_count = arguments[0]
    return name, script, document_count, *rest[:document_count], *arguments


def _skip_page(command: Command) -> Command:
    """Return a read of the first key, to replace the `_ADD_PAGE` command."""
    return "EXISTS", command[3]


# A slot migration loses the feedback of some pages, instead of delaying or failing their requests.
_COMMIT_PAGE = Script(
    "append_log", "append_page", "compare_and_set", "commit_page", migration_fallback=_remove_page_keys
)
_ADD_PAGE = Script("append_log", "append_page", "add_page", migration_fallback=_skip_page)


class PageStore:
    """Reads and writes pages. `ttl_seconds` bounds their age in a namespace that is never built."""

    def __init__(self, keys: Keyspace) -> None:
        self.keys = keys
        self._page_prefixes = [f"{prefix}{PAGES}:" for prefix in keys.partition_prefixes]  # as in `get_user_key`
        self.partition_keys = []
        for partition, prefix in enumerate(keys.partition_prefixes):
            log = get_feedback_log(keys, partition)
            names = log.stream, log.head, prefix + "feedback-users", prefix + "feedback-metadata"
            self.partition_keys.append(PartitionKeys(*map(str.encode, names)))

    def make_commit_command(
        self,
        documents: Sequence[VersionedHash],
        block: bytes,
        time_ms: int,
        previous: bytes,
        layout: EncodedLayout,
        ttl_seconds: int,
    ) -> Command:
        """Return the command that writes a user's `documents` and then the page. Its reply is true after a conflict.

        `previous` starts with the user's previous page. If that is recent and has this layout, its registration stands.
        """
        user = documents[0].user_digest
        script_keys, arguments = make_document_arguments(documents)
        partition = get_partition(user)
        log, head, users, metadata = self.partition_keys[partition]
        script_keys += self._page_prefixes[partition] + user.hex(), log, head
        arguments += block, time_ms
        if block[_REGISTRATION_BYTES] != previous[_REGISTRATION_BYTES]:
            script_keys += users, metadata
            arguments += user, layout.field, layout.text, ttl_seconds
        return _COMMIT_PAGE(script_keys, [len(documents), *arguments])

    def make_add_command(self, user: UserDigest, block: bytes, layout: EncodedLayout, ttl_seconds: int) -> Command:
        """Return the command that stores a page on its own, unless `user` was forgotten at or after its time."""
        user_keys = self.keys.get_user_key(user, USER_DOCUMENT), self.keys.get_user_key(user, PAGES)
        return _ADD_PAGE(
            [*user_keys, *self.partition_keys[get_partition(user)]],
            [block, get_page_time(block), user, layout.field, layout.text, ttl_seconds],
        )

    def make_read_command(self, user: UserDigest, start_ms: float, end_ms: float) -> Command:
        """Return the command that reads the blocks from `start_ms` to `end_ms` inclusive, in time order."""
        return ("ZRANGEBYSCORE", self.keys.get_user_key(user, PAGES), start_ms, end_ms)

    def delete_pages(self, user: UserDigest, blocks: Sequence[bytes]) -> Steps[None]:
        """Delete the pages `blocks` of `user`, and retract their rows."""
        script_keys = self.keys.get_user_key(user, PAGES), *self.partition_keys[get_partition(user)][:2]
        for batch in batched(blocks, _DELETE_BATCH_SIZE):
            pairs = chain.from_iterable((block, retract_page(block, user)) for block in batch)
            yield [_DELETE_PAGES(script_keys, [create_token(), *pairs])]

    def read_retention(self) -> Steps[float]:
        """Return the longest retention period in seconds among the partitions' latest writers, or 0."""
        replies = yield [("HGET", partition_keys.metadata, TTL_FIELD) for partition_keys in self.partition_keys]
        return max(int(reply or 0) for reply in replies) / TTL_FACTOR

    def read_layouts(self, partition: int) -> Steps[dict[int, PageLayout]]:
        """Return the layouts of the pages that have been stored in `partition`, by id."""
        (reply,) = yield [("HGETALL", self.partition_keys[partition].metadata)]
        texts = parse_map_reply(reply)
        return {int(field): PageLayout.from_values(json.loads(texts[field])) for field in texts.keys() - {TTL_FIELD}}
