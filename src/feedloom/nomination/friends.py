"""The items that the user's friends (mutual follows) recently engaged with."""

from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.index.catalogue_arrays import ITEM_ARRAY
from feedloom.index.history import (
    MAX_HISTORY_LENGTH,
    UserHistory,
    count_past_events,
    read_recent_events,
    sum_decayed_weights,
)
from feedloom.kernels.hash_table import create_index_set, find_or_insert
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT, INT32_ARRAY, Indices, Keys, Records, Rows
from feedloom.storage.documents import VersionedHash
from feedloom.storage.events import EVENTS_FIELD, get_event_values
from feedloom.storage.keys import to_key
from feedloom.storage.stamps import compute_type_code
from feedloom.storage.steps import Steps
from feedloom.storage.weight_table import (
    IS_ONCE,
    POINT_COUNT,
    WEIGHT,
    EventWeights,
)


@compile_kernel(ITEM_ARRAY, INT32_ARRAY, INT)
def _find_distinct_events(items: Records, rows: Rows, excluded_author: int) -> Indices:
    """Return the index of the first occurrence of each of `rows`, except for items by the key `excluded_author`."""
    row_set = create_index_set(len(rows))
    distinct_rows = np.empty(len(rows) + 1, np.int32)  # find_or_insert writes a sentinel
    indices = np.empty(len(rows), np.int32)
    count = 0
    for index, row in enumerate(rows):
        if items[row].author_key != excluded_author and find_or_insert(row_set, distinct_rows, count, row) == count:
            indices[count] = index
            count += 1
    return indices[:count]


@register_built_in("friends")
class FriendsNominator(Nominator):
    """A friend's latest event on an item adds `1 / sqrt(1 + age / horizon)`, unless the friend is its author.

    A page must not reveal a friend's events, so at least `fewest` friends must be active and `reason` names none.
    """

    inline: ClassVar[bool] = True

    people: Fanout = 50
    depth: Annotated[int, Field(ge=1, le=MAX_HISTORY_LENGTH)] = 50
    types: list[str] = Field(default_factory=lambda: ["like", "share", "comment", "reply", "visit"])
    horizon: Duration = 600.0
    fewest: Fanout = 3

    def nominate(self, context: Context) -> Steps[Nominations]:
        friends = yield from context.read_friend_documents(self.people)
        type_weights = self._get_type_weights(context.event_weights)
        histories = [self._read_history(context, friend, type_weights) for friend in friends]
        if sum(len(rows) > 0 for rows, _, _ in histories) < self.fewest:
            return NO_NOMINATIONS
        rows, weights, ages = map(np.concatenate, zip(*histories, strict=True))
        weights /= np.sqrt(1 + ages / self.horizon)
        rows, scores = sum_decayed_weights(rows, weights, ages, np.inf, len(rows))
        return context.best(rows, scores, self.limit, above=0.0)

    def _read_history(self, context: Context, friend: VersionedHash, type_weights: EventWeights) -> UserHistory:
        """Return the latest event on each item among the last `depth` events of `friend`, except on their own items."""
        catalogue = context.catalogue
        events = friend.get_words(EVENTS_FIELD)  # two words per event
        stop = count_past_events(events, context.now)
        start = max(stop - self.depth, 0)
        values = get_event_values(friend)[start:stop]
        rows, weights, ages = read_recent_events(
            events[2 * start : 2 * stop], values, catalogue.row_index.table, *type_weights, context.now
        )
        indices = _find_distinct_events(catalogue.items, rows, to_key(friend.user_digest))
        return UserHistory(rows[indices], np.sign(weights[indices]), ages[indices])

    def _get_type_weights(self, weights: EventWeights) -> EventWeights:
        """Return a weight of 1 for each of `types`, unless an event's value decides its weight, as in a rating."""
        type_rows = (self._codes[:, None] == weights.codes) @ np.arange(1, len(weights.codes) + 1)
        table = weights.table[[0, *type_rows]]
        table[1:, WEIGHT] = 1.0
        table[table[:, POINT_COUNT] == 0, IS_ONCE] = False
        return EventWeights(codes=self._codes, table=table)

    @cached_property
    def _codes(self) -> Keys:
        return np.array(sorted({compute_type_code(name) for name in self.types}), np.int64)
