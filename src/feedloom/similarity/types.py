"""The inputs and outputs of the similarity computation, and the array types that its modules share."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type ItemIndices = NDArray[np.integer[Any]]  # dense item numbers, from 0
type SetIndices = NDArray[np.integer[Any]]  # dense set numbers within one matrix, from 0
type Positions = NDArray[np.integer[Any]]  # indices into the items sorted by ascending degree
type PartitionIndices = NDArray[np.integer[Any]]  # indices into the set partitions of all matrices
type Offsets = NDArray[np.int64]  # where each row starts in a flat array
type Lengths = NDArray[np.integer[Any]]  # the number of entries in each set, partition or list
type Degrees = NDArray[np.integer[Any]]  # the number of sets that contain each item
type Costs = NDArray[np.int64]  # the number of counter increments that scoring each row takes
type Similarities = NDArray[np.float32]
type SortKeys = NDArray[np.int64]  # a similarity in the upper 32 bits and an item index in the lower 32
type Mask = NDArray[np.bool_]

MEASURES = ("jaccard", "sorensen", "cosine", "union")


class IncidenceMatrix(NamedTuple):
    """A binary set-by-item matrix in coordinate form, and how it contributes to similarity.

    `sets` and `items` have one entry per pair, in any order. A repeated pair counts once.

    A pair of items with fewer than `min_common` sets in common gets no contribution. `shrink` is added to the
    denominator of every measure except union.

    `max_set_size` limits the cost of a larger (*oversize*) set to that many steps per member. Its members are sorted by
    degree, then by index, and split into the fewest equal partitions that fit. Only items of one partition become
    candidate pairs through that set. The 256 largest oversize sets of a matrix still count for every candidate pair,
    whichever set produced it. The other oversize sets, and all under the union measure, count only within a partition.
    """

    sets: SetIndices
    items: ItemIndices
    weight: float = 1.0
    measure: str = "jaccard"
    max_set_size: int | None = None
    min_common: int = 1
    shrink: float = 0.0


class NeighbourLists(NamedTuple):
    """Lists in CSR form: list i is `items[offsets[i]:offsets[i + 1]]`, by descending score."""

    offsets: Offsets
    items: ItemIndices
    scores: Similarities


def compute_offsets(lengths: Lengths) -> Offsets:
    """Return the prefix sums of `lengths`, with shape `(len(lengths) + 1,)` and a leading 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
