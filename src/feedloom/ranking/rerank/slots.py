"""Slot allocation: which sources may fill each position of a page.

The order of precedence is a pin, a reserved slot, a quota that is due, and the shares. A slot or a share is released
only when its sources have no allowed candidate left. A set of sources is a bit mask, with bit i for source i.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedloom.components.candidates import RankMatrix
from feedloom.kernels.jit import inline_kernel
from feedloom.kernels.types import NO_KEYS, NO_ROWS, NO_SCORES, Floats, Indices, Rows

SourceMasks = NDArray[np.int64]

ALL_SOURCES = -1
EXHAUSTED = np.inf  # the fill count of a share whose sources have no allowed candidate left


class SlotAllocation(NamedTuple):
    """The shares, reserved slots and pins of a page. The default has none."""

    share_sources: SourceMasks = NO_KEYS  # for each share, the sources that fill it
    shares: Floats = NO_SCORES  # for each share, its relative size
    slots: SourceMasks = NO_KEYS  # for each position, the sources for which it is reserved, or 0
    pins: Rows = NO_ROWS  # for each position, the pinned row, or -1
    min_shares: Floats = NO_SCORES  # for each source, its minimum fraction of the page; see `quotas`


@inline_kernel
def get_reserved_sources(allocation: SlotAllocation, position: int) -> int:
    """Return the mask of the sources for which `position` is reserved, or 0."""
    return allocation.slots[position] if position < len(allocation.slots) else 0


@inline_kernel
def find_next_share(allocation: SlotAllocation, fill_counts: Floats) -> int:
    """Return the index of the share that gets the next position by the Sainte-Laguë method, or -1 if none is left."""
    best_index = -1
    best_quotient = np.inf
    for index in range(len(fill_counts)):
        quotient = (fill_counts[index] + 0.5) / allocation.shares[index]
        if fill_counts[index] != EXHAUSTED and (best_index < 0 or quotient < best_quotient):
            best_index = index
            best_quotient = quotient
    return best_index


@inline_kernel
def find_proposing_source(source_ranks: RankMatrix, candidate: int, source_mask: int) -> int:
    """Return the first source in `source_mask` that proposed `candidate`, or -1."""
    for source in range(source_ranks.shape[1]):
        if source_mask >> source & 1 and source_ranks[candidate, source] >= 0:
            return source
    return -1


@inline_kernel
def pop_next_pin(pinned_ranks: Indices, position: int) -> int:
    """Remove the first pin after `position` from `pinned_ranks`. Return its rank, or -1 if there is none."""
    for later_position in range(position + 1, len(pinned_ranks)):
        rank = int(pinned_ranks[later_position])
        if rank >= 0:
            pinned_ranks[later_position] = -1
            return rank
    return -1
