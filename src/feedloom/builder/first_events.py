"""Selects one event for each (user, item) pair, in one pass over a dataset's events."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from feedloom.kernels.jit import compile_kernel, make_array_type
from feedloom.kernels.types import INT, INT32_ARRAY, Indices, Mask

_MASK = make_array_type(types.boolean)


@compile_kernel(INT32_ARRAY, INT32_ARRAY, _MASK, _MASK, INT, nogil=True)
def find_first_events(
    users: Indices, items: Indices, is_candidate: Mask, is_veto: Mask, item_count: int
) -> NDArray[np.intp]:
    """Return the ascending position of each pair's first candidate event, unless the pair has a veto event.

    The arrays have one entry for each event, and are sorted by user.
    """
    last_users = np.full(item_count, -1, np.int32)  # by item: the last user whose pair was selected or vetoed
    positions = np.empty(len(users), np.intp)
    count = 0
    stop = 0  # of the current user's events
    for position, user in enumerate(users):
        while stop < len(users) and users[stop] == user:
            if is_veto[stop]:
                last_users[items[stop]] = user
            stop += 1
        if is_candidate[position] and last_users[items[position]] != user:
            last_users[items[position]] = user
            positions[count] = position
            count += 1
    return positions[:count]
