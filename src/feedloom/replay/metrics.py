"""Accuracy and diversity metrics, and bootstrap confidence intervals."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import combinations
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from feedloom.records import Item
from feedloom.replay.array_types import BootstrapMeans, MetricValues
from feedloom.replay.schedule import EvaluationRequest
from feedloom.replay.timeline import Timeline

BOOTSTRAP_SAMPLE_COUNT = 2000
TOP_AUTHOR_COUNT = 10
_MAX_DIVERSITY_ENTRIES = 20  # per page; the cost is quadratic

type Pages = Sequence[Sequence[str]]  # the item ids served for each request


class AccuracyMetrics(NamedTuple):
    ndcg: float
    hit_rate: float
    mrr: float


class DiversityMetrics(NamedTuple):
    """A metric is None if the log lacks the data for it."""

    coverage: float | None
    diversity: float | None
    novelty: float | None
    freshness: float | None
    author_concentration: float | None


def compute_accuracy[T](page: Sequence[T], relevant_items: Collection[T], limit: int) -> AccuracyMetrics:
    """Score the first `limit` entries of `page`, with binary relevance."""
    hit_indices = [index for index, item in enumerate(page[:limit]) if item in relevant_items]
    if not hit_indices:
        return AccuracyMetrics(ndcg=0.0, hit_rate=0.0, mrr=0.0)
    dcg = sum(map(compute_discount, hit_indices))
    ideal_dcg = sum(map(compute_discount, range(min(len(relevant_items), limit))))
    return AccuracyMetrics(ndcg=dcg / ideal_dcg, hit_rate=1.0, mrr=1 / (hit_indices[0] + 1))


def compute_discount(index: int) -> float:
    """Return the DCG discount of the entry at the zero-based `index`."""
    return 1 / math.log2(index + 2)


def bootstrap_means(values: MetricValues, users: Sequence[str | None], seed: int) -> BootstrapMeans:
    """Return the row means of `values` (variants, requests) in each bootstrap sample, with shape (variants, samples).

    `users` has the user of each request. A user's requests are correlated, so they are resampled as one cluster; an
    anonymous request is its own cluster. All variants share the samples, which makes comparisons paired.
    """
    cluster_indices: dict[Hashable, int] = {}
    request_clusters = []
    for index, user in enumerate(users):
        key = index if user is None else user
        request_clusters.append(cluster_indices.setdefault(key, len(cluster_indices)))
    cluster_count = len(cluster_indices)
    cluster_sums = np.array([np.bincount(request_clusters, row) for row in values])
    cluster_sizes = np.bincount(request_clusters)

    rng = np.random.default_rng(seed)
    means = np.empty((len(values), BOOTSTRAP_SAMPLE_COUNT))
    for sample in range(BOOTSTRAP_SAMPLE_COUNT):
        weights = np.bincount(rng.integers(cluster_count, size=cluster_count), minlength=cluster_count)
        means[:, sample] = (cluster_sums * weights).sum(axis=1) / (cluster_sizes * weights).sum()
    return means


def compute_confidence_interval(samples: BootstrapMeans) -> tuple[float, float]:
    """Return the 95% percentile interval of `samples`."""
    low, high = np.quantile(samples, [0.025, 0.975]).tolist()
    return low, high


def compute_diversity_metrics(
    timeline: Timeline, requests: Sequence[EvaluationRequest], pages: Pages
) -> DiversityMetrics:
    """Compute the beyond-accuracy metrics of `pages`, which has one page for each of `requests`."""
    item_count = timeline.count_items_before(requests[-1].position.time)
    catalogue = {str(item.id): item for item in timeline.items[:item_count]}
    creation_times = dict(zip(catalogue, timeline.item_times, strict=False))
    served_counts = Counter(item_id for page in pages for item_id in page)
    # Until the first item is added, the engine serves ids that are not in the catalogue.
    served_items = {item_id: catalogue[item_id] for item_id in served_counts if item_id in catalogue}
    novelty, interaction_counts = _compute_novelty(timeline, requests, pages)
    known_ids = {*(catalogue or interaction_counts), *served_counts}
    return DiversityMetrics(
        coverage=len(served_counts) / len(known_ids) if known_ids else None,
        diversity=_compute_intra_list_diversity(served_items, pages),
        novelty=novelty,
        freshness=_compute_median_age(creation_times, requests, pages),
        author_concentration=_compute_author_concentration(served_items, served_counts),
    )


def _compute_novelty(
    timeline: Timeline, requests: Sequence[EvaluationRequest], pages: Pages
) -> tuple[float | None, Counter[str]]:
    """Return the mean self-information of the entries in bits, and interaction counts by item at the last request."""
    events = timeline.events
    interaction_counts = Counter[str]()
    total_count = 0
    event_start = 0
    basket_start = 0
    information: list[float] = []
    for request, page in zip(requests, pages, strict=True):
        event_stop = request.position.event_count
        basket_stop = request.position.basket_count
        item_ids = [events.items[index] for index in events.item[event_start:event_stop].tolist()]
        item_ids += [item_id for basket in timeline.baskets[basket_start:basket_stop] for item_id in basket.items]
        interaction_counts.update(item_ids)
        total_count += len(item_ids)
        event_start = event_stop
        basket_start = basket_stop
        information += [math.log2((total_count + 1) / (interaction_counts[item_id] + 1)) for item_id in page]
    return fmean(information) if information else None, interaction_counts


def _compute_intra_list_diversity(items: Mapping[str, Item], pages: Pages) -> float | None:
    """Return the mean over pages of the mean Jaccard distance between two entries' sets of tags and author."""
    labels: dict[str, set[Hashable]] = {}
    for item_id, item in items.items():
        labels[item_id] = {str(tag).casefold() for tag in item.tags}
        if item.author:
            labels[item_id].add((item.author,))  # a tuple cannot equal a tag
    distances = []
    for page in pages:
        label_sets = [labels[item_id] for item_id in page[:_MAX_DIVERSITY_ENTRIES] if labels.get(item_id)]
        if len(label_sets) > 1:
            distances.append(1 - fmean([len(a & b) / len(a | b) for a, b in combinations(label_sets, 2)]))
    return fmean(distances) if distances else None


def _compute_median_age(
    creation_times: Mapping[str, float], requests: Sequence[EvaluationRequest], pages: Pages
) -> float | None:
    """Return the median age in seconds of the dated entries when they were served."""
    ages = [
        request.position.time - creation_times[item_id]
        for request, page in zip(requests, pages, strict=True)
        for item_id in page
        if creation_times.get(item_id, -math.inf) > -math.inf
    ]
    return median(ages) if ages else None


def _compute_author_concentration(items: Mapping[str, Item], served_counts: Counter[str]) -> float | None:
    """Return the fraction of the entries with an author that belong to the most served authors."""
    author_counts = Counter[Hashable]()
    for item_id, item in items.items():
        if item.author is not None:
            author_counts[item.author] += served_counts[item_id]
    if not author_counts:
        return None
    return sum(count for _, count in author_counts.most_common(TOP_AUTHOR_COUNT)) / author_counts.total()
