"""Similarity computed from its definition, on Python sets.

`matrices` is always a list of (settings, sets), where each of the sets is a Python set of items.
"""

from math import sqrt

import numpy as np


def partition_members(members, sets, max_size):
    """Split `members`, sorted by degree and then by id, into the fewest equal partitions of at most `max_size`."""
    ordered = sorted(members, key=lambda item: (sum(item in other_set for other_set in sets), item))
    count = -(-len(ordered) // max_size)
    return [ordered[len(ordered) * index // count : len(ordered) * (index + 1) // count] for index in range(count)]


def compute_similarity(matrices, first, second, max_bitmap_sets=256):
    """Return the weighted sum of each matrix's measure, rounded to float32."""
    total = 0.0
    is_candidate = False
    for settings, sets in matrices:
        max_size = settings.max_set_size or 10**9
        common_sets = [members for members in sets if first in members and second in members]
        same_partition = [
            members
            for members in common_sets
            if any(first in part and second in part for part in partition_members(members, sets, max_size))
        ]
        is_candidate |= bool(same_partition)
        max_size_without_bitmap = max([max_size, *sorted(map(len, sets), reverse=True)[max_bitmap_sets:]])
        counted_sets = [
            members
            for members in common_sets
            if members in same_partition or (settings.measure != "union" and len(members) > max_size_without_bitmap)
        ]
        common = len(counted_sets)
        first_degree = sum(first in members for members in sets)
        second_degree = sum(second in members for members in sets)
        if common >= settings.min_common:
            measures = {
                "jaccard": common / (first_degree + second_degree - common + settings.shrink),
                "sorensen": 2 * common / (first_degree + second_degree + settings.shrink),
                "cosine": common / (sqrt(first_degree * second_degree) + settings.shrink),
                "union": float(np.cumsum(sorted(1 / len(members) for members in counted_sets))[-1]),
            }
            total += settings.weight * measures[settings.measure]
    return float(np.float32(total)) if is_candidate else 0.0


def compute_top_k(matrices, item, items, limit, **options):
    """Return the (item, score) pairs with positive scores, by descending score and then descending item."""
    scored = [(compute_similarity(matrices, item, other, **options), other) for other in items if other != item]
    return [(other, score) for score, other in sorted(scored, reverse=True) if score > 0][:limit]
