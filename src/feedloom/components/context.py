"""The request context that nominators, filters, rankers and rules receive."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from time import perf_counter
from types import MappingProxyType
from typing import Any

import numpy as np

from feedloom.builder.basket_artifact import BASKETS
from feedloom.components.nominations import Nominations, pack_newest, pack_top_k
from feedloom.components.request import Request
from feedloom.errors import InputError, format_value, suggest_name
from feedloom.filtering.nominations import PackedNominations, count_nominations, truncate_nominations
from feedloom.filtering.prefilter import Prefilter
from feedloom.filtering.request_state import (
    RequestState,
    find_followed_authors,
    get_author_affinity,
    get_history,
    get_recent_items,
)
from feedloom.filtering.top_k import select_first_k
from feedloom.index.baskets import BasketIndex
from feedloom.index.catalogue import Catalogue
from feedloom.index.feedback_counts import FeedbackCounts
from feedloom.index.history import UserHistory
from feedloom.index.neighbour_index import NeighbourIndex
from feedloom.index.neighbours import CAPACITY, MAX_LIST_LENGTH, NeighbourCache
from feedloom.index.popularity import DecayedPopularity
from feedloom.index.recent_trials import RecentTrials, read_recent_trials
from feedloom.index.replica import Replica
from feedloom.index.validation import parse_count, parse_flag, parse_half_life, parse_indices, parse_scores
from feedloom.index.view import ReplicaView
from feedloom.kernels.types import NO_ROWS, NO_SCORES, Groups, Keys, Mask, Rows, Scores
from feedloom.records import Attribute, parse_number
from feedloom.storage.digest_sets import get_digests, get_packed_digests
from feedloom.storage.documents import USER_DOCUMENT, VersionedHash, read_documents
from feedloom.storage.events import EVENTS_FIELD, get_event_values
from feedloom.storage.feedback import RECENT_IMPRESSIONS_FIELD
from feedloom.storage.item_records import NOBODY
from feedloom.storage.pages import RECENT_PAGES_FIELD
from feedloom.storage.segments import select_no_rows
from feedloom.storage.steps import Steps
from feedloom.storage.users import (
    BLOCKED_BY_FIELD,
    BLOCKS_FIELD,
    FOLLOWS_FIELD,
    get_interests,
    get_user_attributes,
)
from feedloom.storage.weight_table import EventWeights

AFFINITY_HALF_LIFE = 30 * 86400.0  # seconds; components that share it share one computation of `Context.affinity`
_MAX_SEEDS = CAPACITY // MAX_LIST_LENGTH  # the lists of this many seeds always fit in an empty neighbour cache
_PREFILTERED_ROWS_PER_CACHED_ROW = 4  # scoring this many rows costs less than adding one to a top-k cache
_DEDUPLICATION_THRESHOLD = 64  # repeats in a shorter array cost less than removing them


class Context:
    """The inputs of one request. Components must not modify it, and docs/plugins.md lists what plug-ins may use.

    Items are catalogue rows, and authors and tags are groups; `catalogue` converts ids. Durations are in seconds.
    An invalid argument raises InputError. Rows and groups that are not in the catalogue, such as -1, are skipped.
    """

    # These two are set only on a surface with a component that `reads_feedback`.
    feedback: FeedbackCounts | None = None
    attribution_window_ms = 0

    prefilter: Prefilter | None = None  # internal; set if few items pass one of the request's filters
    nominator_exclusions: Mapping[str, Keys] | None = None  # internal; by name, the items that it may not return

    def __init__(
        self,
        request: Request,
        now: float,
        replica: Replica,
        view: ReplicaView,
        request_state: RequestState,
        user_document: VersionedHash,
        exposure_document: VersionedHash,
    ) -> None:
        self.request = request
        self.user = request.user
        self.location = request.location
        self.now = now
        self.catalogue = view.catalogue
        self.profile = view.profile
        self.items = view.catalogue.row_index.find(request.items) if len(request.items) else NO_ROWS
        # The rest is internal to the engine and its kernels.
        self.request_state = request_state
        self.view = view
        self.user_document = user_document
        self.exposure_document = exposure_document
        self._replica = replica
        self.degraded: list[str] = []  # the names of failed components
        self.failed: list[tuple[str, str]] = []  # (role, name), because a filter may share a nominator's name
        self.trace: list[tuple[str, int, float]] = []  # (stage, item count, perf_counter() at its end)

    # Selection. Each method returns at most `limit` items that are eligible for this request, by descending score.

    def best(
        self, rows: Rows, scores: Scores, limit: int, above: float = -math.inf, min_quality: float = 0.0
    ) -> Nominations:
        """Select the `rows` with the highest `scores`, among those with a finite score greater than `above`."""
        rows = parse_indices(rows, "rows")
        scores = parse_scores(scores, "scores", len(rows))
        if type(above) is not float or math.isnan(above):
            above = parse_number(above, "above", -math.inf, math.inf)
        limit = parse_count(limit, "limit")
        packed = pack_top_k(self.request_state, rows, scores, above, limit, _parse_min_quality(min_quality))
        return Nominations.from_packed(packed, self.request_state)

    def best_of(self, scores: Mapping[str, float], limit: int) -> Nominations:
        """Select the highest-scoring items of a mapping from item id to score."""
        if not isinstance(scores, Mapping):
            raise InputError(f"scores must be a mapping of item id to score, not {format_value(scores)}")
        rows = self.catalogue.find(map(str, scores))
        return self.best(rows, parse_scores(scores.values(), "scores", len(rows)), limit)

    def newest(
        self,
        groups: Groups,
        limit: int,
        *,
        each: int | None = None,
        boosts: Scores | None = None,
        max_age: float | None = None,
        min_quality: float = 0.0,
    ) -> Nominations:
        """Select the newest items of `groups`, at most `each` per group and at most `max_age` seconds old.

        The score is `boost / (1 + age / typical_age)`. `boosts` has one entry per group, and defaults to 1.
        """
        groups = parse_indices(groups, "groups")
        boosts = NO_SCORES if boosts is None else parse_scores(boosts, "boosts", len(groups))
        limit = parse_count(limit, "limit")
        per_group_limit = limit if each is None else parse_count(each, "each") or limit
        min_created = -math.inf if max_age is None else self.now - parse_number(max_age, "max_age", 0, math.inf)
        min_quality = _parse_min_quality(min_quality)
        packed = pack_newest(self.request_state, groups, boosts, per_group_limit, limit, min_created, min_quality)
        return Nominations.from_packed(packed, self.request_state)

    def hottest(self, half_life: float | None, limit: int, people: bool = False) -> Nominations:
        """Select the items with the highest `popularity`."""
        return self.select_most_popular(self.get_popularity_table(half_life, people, configured=False), limit)

    def select_most_popular(self, table: DecayedPopularity, limit: int) -> Nominations:
        """Select the items with the highest values in a table from `get_popularity_table`."""
        limit = parse_count(limit, "limit")
        depth = 0
        while True:
            rows, sums, threshold = table.top_k_cache
            packed = select_first_k(self.request_state, rows, sums, table.get_decay_factor(self.now), limit)
            if count_nominations(packed) >= limit or not threshold:  # at a threshold of 0 the cache is complete
                return Nominations.from_packed(packed, self.request_state)
            depth = 8 * max(depth, len(rows), limit)
            if self.prefilter is not None and len(self.prefilter.rows) <= _PREFILTERED_ROWS_PER_CACHED_ROW * depth:
                rows = self.prefilter.rows
                return self.best(rows, table.get_values(rows, self.now), limit, above=0.0)
            self.view.counters.extend_top_k(table, depth)

    def pack_nominations(self, result: object, limit: int) -> PackedNominations:
        """Return the best `limit` eligible items of a nominator's `result`, in the form that the merger reads."""
        if isinstance(result, Nominations):
            packed = result.get_packed(self.request_state)
            if packed is not None:
                return truncate_nominations(packed, limit)
            return self.pack_nominations(self.best(result.rows, result.scores, limit), limit)
        if isinstance(result, Mapping):
            return self.pack_nominations(self.best_of(result, limit), limit)
        raise TypeError(f"nominate must return a mapping of id to score, or Nominations, not {result!r:.80}")

    # Dataset statistics and indexes.

    def popularity(self, rows: Rows, half_life: float | None = None, people: bool = False) -> Scores:
        """Return for each row the sum of `weight * 2 ** (-age / half_life)` over each user's highest-weight events.

        `half_life` defaults to the profile's. With `people`, a user's first event on an item has weight 1, others 0.
        """
        rows = parse_indices(rows, "rows")
        return self.get_popularity_table(half_life, people, configured=False).get_values(rows, self.now)

    def get_popularity_table(
        self, half_life: float | None, people: bool = False, configured: bool = True
    ) -> DecayedPopularity:
        """Return the popularity table. `configured` is false for a `half_life` that a plug-in may vary per request."""
        people = parse_flag(people, "people")
        if half_life is None:
            return self.view.counters.get_popularity_table(self.profile.half_life, self.now, people)
        return self.view.counters.get_popularity_table(parse_half_life(half_life), self.now, people, configured)

    def get_artifact(self, name: str) -> Any:
        """Return the loaded value of a declared artifact. It is None before the first build, or after a failure."""
        artifacts = self.view.artifacts
        live_replicas = self._replica.live_replicas
        if type(name) is str:
            if name in artifacts:
                return artifacts[name]
            if name in live_replicas:
                return live_replicas[name].value
        raise InputError(
            f"no component declares the artifact {format_value(name)} in list_artifacts; "
            f"{suggest_name(name, [*artifacts, *live_replicas])}"
        )

    def neighbours(self, index: str, seeds: Rows) -> Steps[NeighbourCache]:
        neighbour_index = self.view.artifacts.get(index) if type(index) is str else None
        if type(neighbour_index) is not NeighbourIndex:
            names = [name for name, value in self.view.artifacts.items() if type(value) is NeighbourIndex]
            raise InputError(f"neighbour index {format_value(index)} is unknown; {suggest_name(index, names)}")
        seeds = parse_indices(seeds, "seeds")
        if len(seeds) > _DEDUPLICATION_THRESHOLD:
            seeds = np.unique(seeds)
        if len(seeds) > _MAX_SEEDS:
            raise InputError(f"seeds has {len(seeds)} distinct values; the maximum is {_MAX_SEEDS}")
        return neighbour_index.fetch_lists(seeds)

    @property
    def baskets(self) -> BasketIndex:
        """The basket index, for a component that declares `BasketArtifact`."""
        baskets: BasketIndex = self.get_artifact(BASKETS)
        return baskets

    # User data.

    @property
    def history(self) -> UserHistory:
        """The rows, weights and ages of the user's recent events, newest first."""
        return get_history(self.request_state)

    def recent_items(self, count: int, half_life: float) -> tuple[Rows, Scores]:
        """Return the last `count` distinct rows that the user acted on, and the decayed sum of weights of each."""
        return get_recent_items(self.request_state, parse_count(count, "count"), parse_half_life(half_life))

    def affinity(self, half_life: float) -> tuple[Groups, Scores, int]:
        """Return authors by descending decayed sum of the user's event weights, the sums, and the positive count."""
        return get_author_affinity(self.request_state, parse_half_life(half_life))

    @property
    def event_weights(self) -> EventWeights:
        """The configured weights of the event types, as arrays for kernels."""
        return self._replica.weights

    def get_recent_trials(self) -> RecentTrials:
        """Return the user's latest trials, and whether they engaged with each. It needs `reads_feedback`."""
        return read_recent_trials(
            self.exposure_document.get(RECENT_PAGES_FIELD),
            self.exposure_document.get(RECENT_IMPRESSIONS_FIELD),
            self.user_document.get(EVENTS_FIELD),
            get_event_values(self.user_document),
            *self._replica.weights,
            self.attribution_window_ms,
        )

    def followed(self) -> Groups:
        """Return the authors that the user follows, or -1 for each unknown one. `include_own` adds the user, last."""
        return find_followed_authors(self.request_state)

    def read_friend_documents(self, max_count: int) -> Steps[list[VersionedHash]]:
        """Return the user documents of the mutual follows among the first `max_count` authors that the user follows."""
        blocked = {*get_digests(self.user_document, BLOCKS_FIELD), *get_digests(self.user_document, BLOCKED_BY_FIELD)}
        groups = self.followed()[: parse_count(max_count, "max_count")]
        suspended = find_hidden_authors(self.catalogue, groups)
        followed = zip(get_digests(self.user_document, FOLLOWS_FIELD), suspended.tolist(), strict=False)
        digests = [digest for digest, is_suspended in followed if not is_suspended and digest not in blocked]
        documents = (
            (yield from read_documents(self._replica.keys, digests, USER_DOCUMENT, select_no_rows)) if digests else []
        )
        return [
            document
            for document in documents
            if self.user_document.user_digest in get_packed_digests(document, FOLLOWS_FIELD)
        ]

    @cached_property
    def user_attributes(self) -> Mapping[str, Attribute | list[Attribute]]:
        """The attributes from `set_user_attributes`. It is empty for a user who has none, or is anonymous."""
        return MappingProxyType(get_user_attributes(self.user_document))

    @property
    def request_attributes(self) -> Mapping[str, Attribute | list[Attribute]]:
        """The request's `request_attributes`, or an empty mapping."""
        return MappingProxyType(self.request.request_attributes or {})

    def interests(self) -> Iterable[str]:
        """Return the distinct tags that the user or the request declared an interest in."""
        return dict.fromkeys([*get_interests(self.user_document), *(self.request.interests or ())])

    def memory(self, name: str) -> bytes:
        """Return the last result of `remember` of the nominator `name` for this user and surface, or empty bytes."""
        return self.exposure_document.get(self.get_memory_field(name))

    def get_memory_field(self, name: str) -> bytes:
        """Return the field of the exposure document that stores the state of the nominator `name`."""
        return f"m:{self.request.surface}:{name}".encode()

    def record_stage(self, stage: str, count: int) -> None:
        """Record that `stage` has just ended with `count` items."""
        self.trace.append((stage, count, perf_counter()))


def _parse_min_quality(value: float) -> float:
    return value if type(value) is float and 0 <= value <= 1 else parse_number(value, "min_quality", 0, 1)


def find_hidden_authors(catalogue: Catalogue, groups: Groups) -> Mask:
    """Return a mask of the author `groups` whose audience is NOBODY, as when suspended. A group may be -1."""
    is_hidden: Mask = (groups >= 0) & (catalogue.group_lists["audience"][groups] & NOBODY != 0)
    return is_hidden
