"""The array types and records that the Predictor's modules share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedloom.similarity.types import Lengths

type ItemNumbers = NDArray[np.integer[Any]]  # the stored numbers of item ids; see `id_store`
type IdRanks = NDArray[np.int32]  # integers that sort in the same order as the items' ids
type ListIndices = NDArray[np.integer[Any]]  # indices of lists within one `NeighbourLists`
type Totals = NDArray[np.float64]  # sums of similarities and boosts
type IdRanker = Callable[[ItemNumbers], IdRanks]

ITEM_NUMBER_DTYPE = np.dtype("<u4")


class SetMembers(NamedTuple):
    """Some sets of one matrix: the size of each, and their concatenated members."""

    sizes: Lengths
    items: ItemNumbers
