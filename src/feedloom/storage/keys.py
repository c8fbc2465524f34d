"""Hashes ids to 64-bit keys, and names the Redis keys of a namespace."""

import math
from collections.abc import Iterable
from hashlib import blake2b
from urllib.parse import quote

import numpy as np
from mmh3 import mmh3_x64_128_digest

from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import Keys

FORMAT = 2  # the version of the stored format
FORMAT_MARKER = b"%d" % FORMAT
# Each partition's hash tag. Their slots are evenly spaced, and so are those of the first 16, so a cluster of any size
# gets an even distribution. The tags 0 to 31 would leave four of eight primaries empty.
HASH_TAGS = (10, 102, 11, 103, 171, 63, 170, 62, 25, 137, 24, 136, 58, 56, 59, 57,
             263, 115, 262, 114, 166, 74, 167, 75, 32, 5, 33, 4, 153, 41, 152, 40)  # fmt: skip
PARTITION_COUNT = len(HASH_TAGS)
UserDigest = bytes  # the 16-byte digest of a user's or author's id
_USER_HASHER = blake2b(digest_size=16)  # copying it is faster than constructing one


def hash_item_ids(ids: Iterable[str]) -> Keys:
    """Return the 64-bit Murmur3 key of each id. The catalogue rejects a second id with the same key."""
    return unpack_int64(b"".join([mmh3_x64_128_digest(item_id.encode())[:8] for item_id in ids]))


def hash_item_id(item_id: str) -> int:
    """Return the key of one item id, as `hash_item_ids` does."""
    return to_key(mmh3_x64_128_digest(item_id.encode()))


def hash_user_id(user_id: str) -> UserDigest:
    """Return the digest of `user_id`. It is cryptographic, so that no chosen id can collide with another user's."""
    digest = _USER_HASHER.copy()
    digest.update(user_id.encode())
    return digest.digest()


def hash_author_ids(ids: Iterable[str]) -> Keys:
    """Return the key of each author id: the first 8 bytes of its digest."""
    return np.array([to_key(hash_user_id(author_id)) for author_id in ids], np.int64)


def to_key(digest: bytes) -> int:
    """Return the first 8 bytes of `digest` as a signed little-endian integer."""
    return int.from_bytes(digest[:8], "little", signed=True)


def get_partition(user_digest: UserDigest) -> int:
    """Return the partition that holds the user's documents."""
    return user_digest[15] % PARTITION_COUNT


class Keyspace:
    """The key names of one namespace. The part in braces is the cluster hash tag."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.prefix = f"feedloom:{quote(namespace, safe='')}:"  # quoting leaves no colon, brace or glob character
        self.partition_prefixes = [f"{self.prefix}{{{tag}}}:" for tag in HASH_TAGS]
        self.shared_prefix = f"{self.prefix}{{c}}:"
        self.format_key = self.shared_prefix + "format"
        self.generation_key = self.shared_prefix + "generation"
        self.format_check_time = -math.inf  # the `time.monotonic` of the last check in `prepare_write`
        self.saved_types: set[str] = set()  # event types whose names were stored since that check

    def get_user_key(self, user_digest: UserDigest, kind: str) -> str:
        """Return the name of the user's Redis key of `kind`, in the user's partition."""
        return f"{self.partition_prefixes[get_partition(user_digest)]}{kind}:{user_digest.hex()}"
