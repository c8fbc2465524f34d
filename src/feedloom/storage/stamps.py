"""The layout of a stamp: an event's time, type and flags, packed into one int64.

From the highest bit: the sign, 42 bits of Unix milliseconds, a 19-bit type code, COUNTED and UNDONE.
"""

from typing import Any

import mmh3

from feedloom.kernels.jit import inline_kernel

TIME_SHIFT = 21
TYPE_SHIFT = 2
TYPE_MASK = (1 << 19) - 1
UNDONE = 1  # the event was undone; in a summary, the row is a retraction
# The event can affect its user's interests. That excludes a repeated save, and a vote equal to the previous vote.
COUNTED = 2
FIRST = COUNTED  # in a summary, the same bit marks the first row
FLAG_MASK = COUNTED | UNDONE
ANY_TIME = -1  # the milliseconds of an undo that matches events at every time


def compute_type_code(name: str) -> int:
    """Return the 19-bit code of the event type `name`."""
    return mmh3.hash(name, signed=False) & TYPE_MASK


LIKE = compute_type_code("like")
SAVE = compute_type_code("save")
DISLIKE = compute_type_code("dislike")


@inline_kernel
def get_type_code(stamp: Any) -> Any:
    """Return the type code of `stamp`."""
    return (stamp >> TYPE_SHIFT) & TYPE_MASK


@inline_kernel
def get_seconds(stamp: Any) -> Any:
    """Return the time of `stamp` in Unix seconds."""
    return (stamp >> TIME_SHIFT) / 1000


@inline_kernel
def is_vote(stamp: Any) -> Any:
    """Return whether `stamp` is of a like or a dislike."""
    return (get_type_code(stamp) == LIKE) | (get_type_code(stamp) == DISLIKE)
