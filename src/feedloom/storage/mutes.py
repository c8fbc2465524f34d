"""A user's mutes, which are fields of their user document."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields

import numpy as np

from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, update_documents
from feedloom.storage.item_records import to_json
from feedloom.storage.keys import Keyspace, hash_author_ids, hash_user_id
from feedloom.storage.segments import select_no_rows
from feedloom.storage.steps import Steps
from feedloom.storage.users import ID_FIELD

MUTES_FIELD = b"m"  # JSON: [tags, words]; present if the user has a mute of any kind
MUTED_KEYS_FIELD = b"mk"  # (author key, flag) pairs, so that a request neither parses nor hashes the ids
_MUTED_IDS_FIELD = b"ma"  # JSON: [authors, reposts_by]
# The flags of an author key.
IS_MUTED = 1
HAS_MUTED_REPOSTS = 2


@dataclass(slots=True, kw_only=True)
class Mutes:
    """The muted values as they were written. The field names are keys in exported data."""

    authors: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    reposts_by: list[str] = field(default_factory=list)


MUTE_KINDS = [kind.name for kind in fields(Mutes)]


def get_muted_terms(document: VersionedHash) -> tuple[list[str], list[str]]:
    """Return the user's muted tags and muted words."""
    return _get_list_pair(document, MUTES_FIELD)


def get_mutes(document: VersionedHash) -> Mutes:
    """Return all of the user's mutes."""
    tags, words = get_muted_terms(document)
    authors, reposts_by = _get_list_pair(document, _MUTED_IDS_FIELD)
    return Mutes(authors=authors, tags=tags, words=words, reposts_by=reposts_by)


def update_mutes(keys: Keyspace, changes: Mapping[str, Callable[[Mutes], Mutes]]) -> Steps[None]:
    """Atomically replace each user's mutes with the result of their function in `changes`, keyed by user id."""
    user_ids = {hash_user_id(user): user for user in changes}

    def update_document(document: VersionedHash) -> None:
        user = user_ids[document.user_digest]
        mutes = changes[user](get_mutes(document))
        author_keys = hash_author_ids([*mutes.authors, *mutes.reposts_by])
        flags = np.repeat([IS_MUTED, HAS_MUTED_REPOSTS], [len(mutes.authors), len(mutes.reposts_by)])
        has_mutes = mutes != Mutes()
        document.put(MUTES_FIELD, to_json([mutes.tags, mutes.words]).encode() if has_mutes else b"")
        document.put(MUTED_KEYS_FIELD, np.column_stack([author_keys, flags]).astype("<i8").tobytes())
        document.put(_MUTED_IDS_FIELD, to_json([mutes.authors, mutes.reposts_by]).encode() if len(flags) else b"")
        if has_mutes:
            document.put(ID_FIELD, user.encode())

    yield from update_documents(keys, list(user_ids), USER_DOCUMENT, update_document, select_no_rows)


def _get_list_pair(document: VersionedHash, name: bytes) -> tuple[list[str], list[str]]:
    first, second = json.loads(document.get(name).decode() or "[[],[]]")
    return first, second
