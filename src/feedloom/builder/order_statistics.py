"""Exact order statistics of values that are spread over chunks, from a small sample of each chunk."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedloom.builder.dataset import BuildDataset
from feedloom.builder.partitioned_dataset import PartitionedDataset
from feedloom.kernels.types import Floats, Offsets
from feedloom.storage.steps import Steps

SAMPLE_STEP = 256


def sample_values(values: Floats) -> Floats:
    """Return every SAMPLE_STEP-th of `values`, from the greatest down."""
    return np.sort(values)[::-SAMPLE_STEP].copy()


def find_bounds(samples: Sequence[Floats], rank: int) -> tuple[float, float]:
    """Return a lower and an upper bound on the value that `rank` others exceed or equal. There may be fewer values.

    `samples` has one `sample_values` for each chunk. Ties aside, the bounds span about SAMPLE_STEP of each.
    """
    merged = np.sort(np.concatenate(samples))[::-1]
    upper_index = rank // SAMPLE_STEP
    lower_index = upper_index + len(samples) + 1
    lower = float(merged[lower_index]) if lower_index < len(merged) else -math.inf
    return lower, float(merged[min(upper_index, len(merged) - 1)]) if len(merged) else math.inf


def find_ranked_values(
    dataset: PartitionedDataset,
    get_values: Callable[[BuildDataset], Floats],
    samples: Sequence[Floats],
    ranks: list[int],
) -> Steps[Floats]:
    """Return the values at the ascending `ranks`, where 0 is the greatest of `get_values` in any chunk."""
    bounds = find_bounds(samples, ranks[-1])[0], find_bounds(samples, ranks[0])[1]
    results = yield from dataset.map_chunks(_count_values, get_values, bounds)
    values = np.concatenate([values for _, values, _ in results])
    order = np.argsort(-values)
    stop_ranks = np.concatenate([counts for _, _, counts in results])[order].cumsum()
    stop_ranks += sum(greater_count for greater_count, _, _ in results)
    ranked: Floats = values[order[stop_ranks.searchsorted(ranks, "right")]]
    return ranked


def _count_values(
    dataset: BuildDataset, get_values: Callable[[BuildDataset], Any], bounds: tuple[float, float]
) -> tuple[int, Floats, Offsets]:
    """Return the number of values above `bounds`, and the distinct ones within them with their counts."""
    values = get_values(dataset)
    distinct, counts = np.unique(values[(values >= bounds[0]) & (values <= bounds[1])], return_counts=True)
    return int(np.count_nonzero(values > bounds[1])), distinct, counts
