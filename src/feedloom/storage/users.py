"""Follows, blocks, interests and attributes: the fields of a user document other than its events.

FOLLOWS_FIELD and BLOCKS_FIELD are the source of truth. Each has a reverse index in the author's slot: the followers set
and BLOCKED_BY_FIELD. An index entry is added before its source and removed after it, so a crash leaves only extra ones.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, chain

from feedloom.records import Attributes
from feedloom.storage.backoff import ConflictBackoff
from feedloom.storage.digest_sets import Relationships, apply_set_operation, get_digests
from feedloom.storage.documents import (
    USER_DOCUMENT,
    VERSION_FIELD,
    VersionedHash,
    get_user_set_key,
    read_documents,
    update_documents,
)
from feedloom.storage.events import ERASED_AT_FIELD, EVENTS_FIELD, get_event_pairs
from feedloom.storage.keys import Keyspace, UserDigest, get_partition, hash_user_id
from feedloom.storage.segments import select_no_rows
from feedloom.storage.stamps import UNDONE
from feedloom.storage.steps import CommandBatch, Script, Steps

ID_FIELD = b"n"
INTERESTS_FIELD = b"t"  # a JSON list of tags
ATTRIBUTES_FIELD = b"a"  # a JSON object
# These three are digest sets; see `storage.digest_sets`.
FOLLOWS_FIELD = b"f"
BLOCKS_FIELD = b"b"
BLOCKED_BY_FIELD = b"B"

_BATCH_SIZE = 1000
_DELETE_USER = Script("delete_user")
_DELETE_USER_ID = Script("delete_user_id")


def get_interests(document: VersionedHash) -> list[str]:
    """Return the tags that the user declared as interests."""
    encoded = document.get(INTERESTS_FIELD)
    tags: list[str] = json.loads(encoded) if encoded else []
    return tags


def get_user_attributes(document: VersionedHash) -> Attributes:
    """Return the user's stored attributes."""
    attributes: Attributes = json.loads(document.get(ATTRIBUTES_FIELD).decode() or "{}")
    return attributes


def get_followers_key(keys: Keyspace, author: UserDigest) -> str:
    """Return the key of a superset of the author's followers. Only `forget_user` reads its members."""
    return keys.get_user_key(author, "followers")


def update_follows(keys: Keyspace, pairs: Sequence[tuple[str, str]], add: bool) -> Steps[None]:
    """Add or remove a follow for each (user id, author id) in `pairs`."""
    user_ids, follows = _hash_pairs(pairs)
    if add:
        followers = _invert_relationships(follows)
        yield from update_follower_sets(keys, followers, "SADD")  # first, so that `delete_users` keeps the authors' ids
        yield from _store_missing_ids(keys, user_ids, list(followers))
    yield from update_relationships(keys, FOLLOWS_FIELD, follows, add, user_ids)
    yield from sync_reverse_index(keys, FOLLOWS_FIELD, follows, add, user_ids)


def update_blocks(keys: Keyspace, pairs: Sequence[tuple[str, str]], add: bool) -> Steps[None]:
    """Add or remove a block for each (user id, author id) in `pairs`."""
    user_ids, blocks = _hash_pairs(pairs)
    if add:
        yield from write_reverse_index(keys, BLOCKS_FIELD, blocks, True, user_ids)
    yield from update_relationships(keys, BLOCKS_FIELD, blocks, add, user_ids)
    yield from sync_reverse_index(keys, BLOCKS_FIELD, blocks, add, user_ids)


def sync_reverse_index(
    keys: Keyspace, field: bytes, relationships: Relationships, add: bool, user_ids: Mapping[UserDigest, str]
) -> Steps[None]:
    """Make the reverse index of `field` match its source for `relationships`, which were just added or removed.

    Each write is followed by a read of the source, and is reverted if a concurrent call has changed that. So the last
    writer of an entry leaves it correct, in any interleaving.
    """
    added: Relationships = relationships if add else {}
    removed: Relationships = {} if add else relationships
    backoff = ConflictBackoff()
    while True:
        yield from write_reverse_index(keys, field, added, True, user_ids)
        yield from write_reverse_index(keys, field, removed, False, user_ids)
        changed = {user: added.get(user, set()) | removed.get(user, set()) for user in added.keys() | removed.keys()}
        current = yield from apply_set_operation(keys, field, "find", changed, {})
        wrongly_added = _subtract_relationships(added, current)
        added = _intersect_relationships(removed, current)
        removed = wrongly_added
        if not added and not removed:
            return
        yield backoff.record_conflict()


def write_reverse_index(
    keys: Keyspace, field: bytes, relationships: Relationships, add: bool, user_ids: Mapping[UserDigest, str]
) -> Steps[None]:
    """Add or remove the index entries of `relationships`, from users to authors, for follows or blocks by `field`."""
    users_by_author = _invert_relationships(relationships)
    if field == FOLLOWS_FIELD:
        yield from update_follower_sets(keys, users_by_author, "SADD" if add else "SREM")
    else:
        yield from update_relationships(keys, BLOCKED_BY_FIELD, users_by_author, add, user_ids)


class BlockAudit:
    """Finds the blocks that only one of their two documents has, as after a crash, and repairs BLOCKED_BY_FIELD."""

    def __init__(self) -> None:
        self._unmatched: set[tuple[UserDigest, UserDigest]] = set()

    def add_documents(self, documents: Iterable[VersionedHash]) -> None:
        """Add the blocks in `documents`. Each user document of the namespace must be added exactly once."""
        for document in documents:
            if BLOCKS_FIELD in document.fields or BLOCKED_BY_FIELD in document.fields:
                self._unmatched ^= {(document.user_digest, author) for author in get_digests(document, BLOCKS_FIELD)}
                self._unmatched ^= {(user, document.user_digest) for user in get_digests(document, BLOCKED_BY_FIELD)}

    def add_audit(self, other: BlockAudit) -> None:
        """Add the documents that were added to `other`."""
        self._unmatched ^= other._unmatched

    def repair_index(self, keys: Keyspace) -> Steps[None]:
        """Make the reverse index match its source for each unmatched block."""
        relationships = _group_pairs(self._unmatched)
        current = yield from apply_set_operation(
            keys, BLOCKS_FIELD, "find", relationships, {}
        )  # the scan is no snapshot
        yield from sync_reverse_index(keys, BLOCKS_FIELD, _intersect_relationships(relationships, current), True, {})
        yield from sync_reverse_index(keys, BLOCKS_FIELD, _subtract_relationships(relationships, current), False, {})


def write_json_field(keys: Keyspace, field: bytes, values: Mapping[str, object], replace: bool = True) -> Steps[None]:
    """Store `values`, keyed by user id, in INTERESTS_FIELD or ATTRIBUTES_FIELD. An empty value deletes the field.

    Without `replace`, an existing value is kept.
    """
    user_ids = {hash_user_id(user): user for user in values}

    def update_document(document: VersionedHash) -> None:
        user = user_ids[document.user_digest]
        if replace or field not in document.fields:
            document.put(field, json.dumps(values[user]).encode() if values[user] else b"")
        if document.is_changed:
            document.put(ID_FIELD, user.encode())

    yield from update_documents(keys, list(user_ids), USER_DOCUMENT, update_document, select_no_rows)


def delete_users(keys: Keyspace, documents: Sequence[VersionedHash]) -> Steps[None]:
    """Delete each of the user `documents`, unless its user has followers or it has changed since it was read."""
    commands = []
    for document in documents:
        if document.fields:
            user = document.user_digest
            script_keys = [document.key, get_followers_key(keys, user), get_user_set_key(keys, get_partition(user))]
            commands.append(_DELETE_USER(script_keys, [document.fields[VERSION_FIELD], user]))
    yield commands


def update_relationships(
    keys: Keyspace, field: bytes, relationships: Relationships, add: bool, user_ids: Mapping[UserDigest, str]
) -> Steps[None]:
    """Add or remove `relationships` in `field` of each user's document. An addition also stores the user's id."""
    yield from apply_set_operation(keys, field, "add" if add else "remove", relationships, user_ids if add else {})
    if field == BLOCKED_BY_FIELD and not add:
        yield from _delete_unused_ids(keys, list(relationships))


def _delete_unused_ids(keys: Keyspace, users: Sequence[UserDigest]) -> Steps[None]:
    """Delete the id of each of `users` who was forgotten and has no blocker left."""
    for batch in batched(users, _BATCH_SIZE):
        flags = yield [
            ("HEXISTS", keys.get_user_key(user, USER_DOCUMENT), field)
            for user in batch
            for field in (ERASED_AT_FIELD, BLOCKED_BY_FIELD)
        ]
        candidates = [user for i, user in enumerate(batch) if flags[2 * i] and not flags[2 * i + 1]]
        documents = yield from read_documents(keys, candidates, USER_DOCUMENT)
        yield [
            _DELETE_USER_ID(
                [document.key, get_followers_key(keys, document.user_digest)],
                [document.fields[VERSION_FIELD], os.urandom(8)],
            )
            for document in documents
            if _has_unused_id(document)
        ]


def update_follower_sets(keys: Keyspace, followers: Relationships, command_name: str) -> Steps[None]:
    """Run `command_name`, SADD or SREM, on the followers set of each author in `followers`."""
    commands: CommandBatch = [
        (command_name, get_followers_key(keys, author), *members)
        for author, users in followers.items()
        for members in batched(users, _BATCH_SIZE)
    ]
    for batch in batched(commands, _BATCH_SIZE):
        yield list(batch)


def read_followers(keys: Keyspace, author: UserDigest) -> Steps[set[UserDigest]]:
    """Return the members of the followers set of `author`."""
    cursor = b"0"
    followers: set[UserDigest] = set()
    while True:
        ((cursor, members),) = yield [("SSCAN", get_followers_key(keys, author), cursor, "COUNT", _BATCH_SIZE)]
        followers.update(members)
        if int(cursor) == 0:
            return followers


def read_user_ids(keys: Keyspace, users: Sequence[UserDigest]) -> Steps[list[str | None]]:
    """Return the stored id of each of `users`, or None where there is none."""
    user_ids: list[str | None] = []
    for batch in batched(users, _BATCH_SIZE):
        replies = yield [("HGET", keys.get_user_key(user, USER_DOCUMENT), ID_FIELD) for user in batch]
        user_ids += [reply and reply.decode() for reply in replies]
    return user_ids


def _store_missing_ids(keys: Keyspace, user_ids: Mapping[UserDigest, str], users: list[UserDigest]) -> Steps[None]:
    """Store the id of each of `users` whose document lacks it. A follow holds only the author's digest."""

    def store_id(document: VersionedHash) -> None:
        document.put(ID_FIELD, user_ids[document.user_digest].encode())

    stored_ids = yield from read_user_ids(keys, users)
    users_without_id = [user for user, stored_id in zip(users, stored_ids, strict=True) if not stored_id]
    yield from update_documents(keys, users_without_id, USER_DOCUMENT, store_id, select_no_rows)


def _has_unused_id(document: VersionedHash) -> bool:
    """Return whether this is a forgotten user whose id was kept only for other users' blocks, and no block remains."""
    return (
        ERASED_AT_FIELD in document.fields
        and set(document.list_fields()) - {EVENTS_FIELD} == {ID_FIELD, ERASED_AT_FIELD}
        and bool((get_event_pairs(document)[:, 1] & UNDONE).all())
    )


def _intersect_relationships(relationships: Relationships, others: Relationships) -> Relationships:
    return {user: common for user, authors in relationships.items() if (common := authors & others[user])}


def _subtract_relationships(relationships: Relationships, others: Relationships) -> Relationships:
    return {user: remaining for user, authors in relationships.items() if (remaining := authors - others[user])}


def _group_pairs(pairs: Iterable[tuple[UserDigest, UserDigest]]) -> Relationships:
    groups: dict[UserDigest, set[UserDigest]] = {}
    for key, member in pairs:
        groups.setdefault(key, set()).add(member)
    return groups


def _invert_relationships(relationships: Relationships) -> Relationships:
    return _group_pairs((author, user) for user, authors in relationships.items() for author in authors)


def _hash_pairs(pairs: Sequence[tuple[str, str]]) -> tuple[dict[UserDigest, str], Relationships]:
    """Return the id of each digest in the (user id, author id) `pairs`, and each user's authors."""
    digests = {user_id: hash_user_id(user_id) for user_id in set(chain.from_iterable(pairs))}
    relationships = _group_pairs((digests[user_id], digests[author_id]) for user_id, author_id in pairs)
    return {digest: user_id for user_id, digest in digests.items()}, relationships
