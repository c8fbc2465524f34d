"""Boosts, which multiply the scores of specified items, authors and tags."""

from collections.abc import Sequence

import numpy as np

from feedloom.components.context import Context
from feedloom.config.schema import Boost
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import (
    FLOAT64_ARRAY,
    INT32_ARRAY,
    WRITABLE_INT32_ARRAY,
    Floats,
    Groups,
    Records,
    Rows,
    Scores,
)


def apply_boosts(context: Context, rows: Rows, scores: Scores, boosts: Sequence[Boost]) -> Scores:
    """Return the boosted `scores` of `rows`. A negative score is divided, so a factor above 1 always raises a score."""
    catalogue = context.catalogue
    target_rows = np.full(len(boosts), -1, np.int32)
    target_groups = np.full(len(boosts), -1, np.int32)
    for index, boost in enumerate(boosts):
        if boost.item is not None:
            target_rows[index] = catalogue.find([boost.item])[0]
        elif boost.author:
            target_groups[index] = catalogue.authors([boost.author])[0]
        else:
            target_groups[index] = catalogue.tags([boost.tag or ""])[0]
    factors = np.array([boost.factor for boost in boosts])
    return _apply_factors(catalogue.items, catalogue.memberships, rows, scores, target_rows, target_groups, factors)


@compile_kernel(ITEM_ARRAY, WRITABLE_INT32_ARRAY, INT32_ARRAY, FLOAT64_ARRAY, INT32_ARRAY, INT32_ARRAY, FLOAT64_ARRAY)
def _apply_factors(
    items: Records,
    memberships: Groups,
    rows: Rows,
    scores: Scores,
    target_rows: Rows,
    target_groups: Groups,
    factors: Floats,
) -> Scores:
    """Apply each of `factors` to the items that match its target row or group. An unused target is -1."""
    boosted_scores = np.empty(len(rows))
    for index, row in enumerate(rows):
        item = items[row]
        factor = 1.0
        for boost in range(len(factors)):
            is_match = target_rows[boost] == row or 0 <= target_groups[boost] == item.author
            for membership in range(item.membership_offset, item.membership_offset + item.tag_count):
                if memberships[membership] == target_groups[boost]:
                    is_match = True
            if is_match:
                factor *= factors[boost]
        boosted_scores[index] = scores[index] * factor if scores[index] > 0 else scores[index] / factor
    return boosted_scores
