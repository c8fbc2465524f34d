"""Suggests authors to follow. Each source reads a bounded amount, so the cost does not grow with the dataset."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from feedloom.components.context import AFFINITY_HALF_LIFE, Context, find_hidden_authors
from feedloom.engine.arguments import parse_request
from feedloom.engine.context_loader import load_context, resolve_surface
from feedloom.engine.runtime import Runtime
from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ALL_ITEMS_GROUP
from feedloom.index.neighbours import AUTHOR_INDEX, aggregate_neighbours
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_ROWS, NO_SCORES, Groups, Rows, Scores
from feedloom.storage.digest_sets import get_digests, sample_digests
from feedloom.storage.item_records import ADDED, ERASED, REMOVED
from feedloom.storage.keys import UserDigest, hash_author_ids, to_key
from feedloom.storage.mutes import get_mutes
from feedloom.storage.steps import Steps
from feedloom.storage.users import BLOCKED_BY_FIELD, BLOCKS_FIELD, FOLLOWS_FIELD

_MAX_SEEDS = 50  # followed authors, and as many by affinity
_MAX_NEIGHBOURS = 20  # for each seed
_MAX_INTERESTS = 20
_MAX_SCANNED_ITEMS = 2000  # for each source that reads items
_MAX_CANDIDATES = 2000  # for each source
_MAX_CHECKED_ITEMS = 32  # an author needs a visible item among this many of their newest


@dataclass(frozen=True, slots=True)
class AuthorSuggestion:
    """`reason` is text for the user, from the source that adds most to `score`. It names no other user."""

    id: str
    score: float
    reason: str


class _Source(NamedTuple):
    reason: str
    weight: float  # what its best author adds to a score
    authors: Groups  # may repeat, or be -1
    scores: Scores


def suggest_authors(runtime: Runtime, user: object, limit: object) -> Steps[list[AuthorSuggestion]]:
    """Return at most `limit` authors by descending score. `user` may be None."""
    request = parse_request(user, "home", {"limit": limit, "peek": True})
    context, _ = yield from load_context(runtime, request, resolve_surface(runtime, request))
    catalogue = context.catalogue
    document = context.user_document
    hidden_keys = {
        to_key(document.user_digest),
        *map(to_key, get_digests(document, BLOCKS_FIELD) + get_digests(document, BLOCKED_BY_FIELD)),
        *hash_author_ids(get_mutes(document).authors).tolist(),
    }
    followed = _sample_follows(context, hidden_keys)
    authors, affinities, positive_count = context.affinity(AFFINITY_HALF_LIFE)
    hidden_authors = catalogue.group_index.find(np.fromiter(hidden_keys, np.int64))
    is_seed = ~np.isin(authors[:positive_count], hidden_authors)
    enjoyed = authors[:positive_count][is_seed][:_MAX_SEEDS], affinities[:positive_count][is_seed][:_MAX_SEEDS]
    interests = catalogue.tags(list(islice(context.interests(), _MAX_INTERESTS)))
    sources = [
        _Source("Followed by people you follow", 1.0, *(yield from _score_follow_graph(runtime, catalogue, followed))),
        _Source("Like authors you follow or enjoy", 1.0, *(yield from _score_similar(context, followed, *enjoyed))),
        _Source("You enjoy their posts", 0.5, *enjoyed),
        _Source("Posts about your interests", 0.25, *_score_recent(context, interests[interests >= 0])),
        _Source("Popular now", 0.05, *_score_popular(context)),
        _Source("Posted recently", 0.001, *_score_recent(context, ALL_ITEMS_GROUP)),
    ]
    excluded = np.concatenate([hidden_authors, context.followed(), authors[positive_count:]])
    return _select_authors(context, sources, excluded, request.limit)


def _sample_follows(context: Context, hidden_keys: set[int]) -> list[UserDigest]:
    """Return at most _MAX_SEEDS followed authors who are not hidden from the user. The sample differs by user."""
    digests = get_digests(context.user_document, FOLLOWS_FIELD)
    groups = context.followed()[: len(digests)]
    is_hidden = find_hidden_authors(context.catalogue, groups).tolist()
    start = bisect(digests, context.user_document.user_digest)
    indices = range(start - len(digests), start)
    visible = (digests[i] for i in indices if not is_hidden[i] and to_key(digests[i]) not in hidden_keys)
    return list(islice(visible, _MAX_SEEDS))


def _score_follow_graph(
    runtime: Runtime, catalogue: Catalogue, followed: Sequence[UserDigest]
) -> Steps[tuple[Groups, Scores]]:
    """Return whom `followed` follow, with Adamic-Adar weights. Only one leaf of a long follow list is read."""
    if not followed:
        return NO_ROWS, NO_SCORES
    samples = yield from sample_digests(runtime.keys, FOLLOWS_FIELD, followed)
    key_lists = [unpack_int64(leaf)[::2] for leaf, _ in samples]  # a digest's first word is its author key
    weights = 1 / np.log([2 + follow_count for _, follow_count in samples])
    return catalogue.group_index.find(np.concatenate(key_lists)), np.repeat(weights, [*map(len, key_lists)])


def _score_similar(
    context: Context, followed: Sequence[UserDigest], enjoyed: Groups, affinities: Scores
) -> Steps[tuple[Groups, Scores]]:
    """Return the neighbours of the seeds. A follow has the weight of the highest affinity."""
    followed_authors = context.catalogue.group_index.find(np.array([*map(to_key, followed)], np.int64))
    seeds = np.concatenate([followed_authors, enjoyed])
    if not len(seeds) or context.view.artifacts.get(AUTHOR_INDEX) is None:
        return NO_ROWS, NO_SCORES
    weights = np.concatenate([np.ones(len(followed)), affinities / affinities[:1]])
    cache = yield from context.neighbours(AUTHOR_INDEX, seeds)
    return aggregate_neighbours(cache.lists, seeds, weights, _MAX_NEIGHBOURS, NO_ROWS)


def _score_popular(context: Context) -> tuple[Groups, Scores]:
    """Return the author and the popularity of each of the most popular items."""
    table = context.get_popularity_table(None)
    if table.top_k_cache.threshold and len(table.top_k_cache.rows) < _MAX_SCANNED_ITEMS // 4:
        context.view.counters.extend_top_k(table, _MAX_SCANNED_ITEMS)
    rows = _filter_visible(context, table.top_k_cache.rows[:_MAX_SCANNED_ITEMS])
    return context.catalogue.items["author"][rows], table.get_values(rows, context.now)


def _score_recent(context: Context, groups: Groups) -> tuple[Groups, Scores]:
    """Return the author of each of the newest items of `groups`, and a score that falls with the item's age."""
    row_lists = [_get_newest_rows(context.catalogue, group, _MAX_SCANNED_ITEMS // len(groups)) for group in groups]
    items = context.catalogue.items[_filter_visible(context, np.concatenate([NO_ROWS, *row_lists]))]
    return items["author"], 1 / (1 + (context.now - items["created"]) / context.profile.typical_age)


def _select_authors(context: Context, sources: list[_Source], excluded: Groups, limit: int) -> list[AuthorSuggestion]:
    """Sum the sources' normalised scores, and return the best authors who are public and have a visible item."""
    catalogue = context.catalogue
    totals: dict[int, float] = defaultdict(float)
    reasons: dict[int, tuple[float, str]] = {}
    for source in sources:
        is_valid = (source.authors >= 0) & (source.scores > 0) & ~np.isin(source.authors, excluded)
        is_valid &= catalogue.group_lists["audience"][source.authors] == 0
        authors, indices = np.unique(source.authors[is_valid], return_inverse=True)
        sums = np.bincount(indices, source.scores[is_valid])
        order = np.lexsort((catalogue.group_index.keys[authors], -sums))[:_MAX_CANDIDATES]
        scores = source.weight * sums[order] / sums[order[:1]]
        for author, score in zip(authors[order].tolist(), scores.tolist(), strict=True):
            totals[author] += score
            reasons[author] = max(reasons.get(author, (-math.inf, "")), (score, source.reason))
    candidates = np.fromiter(totals, np.int32)
    order = np.lexsort((catalogue.group_index.keys[candidates], -np.fromiter(totals.values(), float)))
    suggestions: list[AuthorSuggestion] = []
    for author in candidates[order[:_MAX_CANDIDATES]].tolist():
        if len(suggestions) == limit:
            break
        if len(rows := _filter_visible(context, _get_newest_rows(catalogue, author, _MAX_CHECKED_ITEMS))):
            author_id = str(catalogue.item(int(rows[0])).author)
            suggestions.append(AuthorSuggestion(id=author_id, score=totals[author], reason=reasons[author][1]))
    return suggestions


def _get_newest_rows(catalogue: Catalogue, group: int, max_count: int) -> Rows:
    start, count, _, _ = catalogue.group_lists[group].tolist()
    rows: Rows = catalogue.postings[start + max(count - max_count, 0) : start + count].copy()
    return rows


def _filter_visible(context: Context, rows: Rows) -> Rows:
    """Return the `rows` that are published, and neither removed nor expired. A seen item still shows its author."""
    items = context.catalogue.items[rows]
    is_visible = (items["state"] & (ADDED | REMOVED | ERASED) == ADDED) & (items["created"] <= context.now)
    visible_rows: Rows = rows[is_visible & ~(items["expires"] <= context.now)]
    return visible_rows
