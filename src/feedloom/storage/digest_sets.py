"""Digest sets: the sorted sets of user digests in a user document, which change without being read whole.

A set is a trie of hash fields. A leaf holds at most CHUNK_BYTES of concatenated digests, in ascending order. A larger
node is a branch, and its children are the fields `FIELD.0` to `FIELD.f`, by the next hexadecimal digit of a digest.
Almost every set is one leaf. A script changes it in place, so concurrent writers of one set never conflict.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import Any, Literal

from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, get_user_set_key
from feedloom.storage.keys import Keyspace, UserDigest, get_partition
from feedloom.storage.steps import Script, Steps

Relationships = Mapping[UserDigest, set[UserDigest]]
type _Slice = tuple[UserDigest, Sequence[UserDigest]]  # a user, and some of their digests in ascending order

_DIGEST_BYTES = 16
_BRANCH = b"*"
_SAMPLE_DEPTH = 4
_MAX_SCRIPT_USERS = 128
_MAX_SCRIPT_DIGESTS = 2048  # bounds the time for which a script blocks Redis
_SCRIPTS_PER_ROUND_TRIP = 32
_UPDATE_SETS = Script("digest_set", "update_digest_sets")
_MIGRATE_SET = Script("digest_set", "migrate_digest_set")


def get_packed_digests(document: VersionedHash, field: bytes) -> bytes:
    """Return the concatenated members of the set `field`, in ascending order."""
    node = document.fields.get(field, b"")
    if len(node) != 1:
        return node
    return b"".join([get_packed_digests(document, b"%s.%x" % (field, digit)) for digit in range(16)])


def get_digests(document: VersionedHash, field: bytes) -> list[UserDigest]:
    """Return the members of the set `field`, in ascending order."""
    return _split_digests(get_packed_digests(document, field))


def get_root_field(field: bytes) -> bytes:
    """Return the set's field if `field` is one of its nodes, and otherwise `field`."""
    return field.partition(b".")[0]


def apply_set_operation(
    keys: Keyspace,
    field: bytes,
    operation: Literal["add", "remove", "find"],
    relationships: Relationships,
    user_ids: Mapping[UserDigest, str],
) -> Steps[Relationships]:
    """Apply `operation` to each user's set `field`, and store the id of each user who is in `user_ids`.

    For "find", returns each user's digests that are members.
    """
    members: dict[UserDigest, set[UserDigest]] = {user: set() for user in relationships}
    for batches in batched(_split_into_scripts(relationships), _SCRIPTS_PER_ROUND_TRIP):
        commands = []
        for batch in batches:
            script_keys = [get_user_set_key(keys, get_partition(batch[0][0]))]
            arguments: list[Any] = [field, operation, os.urandom(8)]
            for user, digests in batch:
                script_keys.append(keys.get_user_key(user, USER_DOCUMENT))
                arguments += user, user_ids.get(user, ""), b"".join(digests)
            commands.append(_UPDATE_SETS(script_keys, arguments))
        for batch, reply in zip(batches, (yield commands), strict=True):
            for (user, _), packed in zip(batch, reply, strict=True):
                members[user].update(_split_digests(packed))
    return members


def sample_digests(keys: Keyspace, field: bytes, users: Sequence[UserDigest]) -> Steps[list[tuple[bytes, int]]]:
    """Return for each user the first leaf of the set `field`, and an estimate of the set's size."""
    fields = [field + b".0" * depth for depth in range(_SAMPLE_DEPTH)]
    replies = yield [("HMGET", keys.get_user_key(user, USER_DOCUMENT), *fields) for user in users]
    samples = []
    for nodes in replies:
        depth = nodes.count(_BRANCH)
        leaf = (depth < _SAMPLE_DEPTH and nodes[depth]) or b""
        samples.append((leaf, len(leaf) // _DIGEST_BYTES * 16**depth))
    return samples


def convert_chunked_sets(documents: Sequence[VersionedHash], fields: Sequence[bytes]) -> Steps[None]:
    """Convert those of the sets `fields` that format 1 stored in several chunks."""
    yield [
        _MIGRATE_SET([document.key], [field, os.urandom(8)])
        for document in documents
        for field in fields
        if field + b"/1" in document.fields
    ]


def _split_into_scripts(relationships: Relationships) -> Iterator[list[_Slice]]:
    """Yield batches of bounded size, each of the users of one partition."""
    batch: list[_Slice] = []
    digest_count = 0
    for user in sorted(relationships, key=get_partition):
        for digests in batched(sorted(relationships[user]), _MAX_SCRIPT_DIGESTS):
            is_full = len(batch) == _MAX_SCRIPT_USERS or digest_count + len(digests) > _MAX_SCRIPT_DIGESTS
            if batch and (is_full or get_partition(user) != get_partition(batch[0][0])):
                yield batch
                batch = []
                digest_count = 0
            batch.append((user, digests))
            digest_count += len(digests)
    if batch:
        yield batch


def _split_digests(packed: bytes) -> list[UserDigest]:
    return [packed[start : start + _DIGEST_BYTES] for start in range(0, len(packed), _DIGEST_BYTES)]
