"""The newest or most popular items in and around the request's geohash cell."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.config.types import Fraction
from feedloom.filtering.author_cap import pack_newest_with_cap
from feedloom.filtering.nominations import (
    NO_PACKED_NOMINATIONS,
    PackedNominations,
    count_nominations,
    pack_nominations,
    unpack_nominations,
)
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.catalogue_arrays import ALL_ITEMS_GROUP
from feedloom.index.geo import compute_adjacent_cells
from feedloom.index.popularity import ROWS_PER_POPULAR_ROW
from feedloom.kernels.hash_table import create_hash_table, find_indices, get_value, mix_bits, set_value
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import BYTES, INT, Groups
from feedloom.nomination.cell_cover import find_covering_cells

Precision = Annotated[int, Field(ge=1, le=12)]
_RADIUS_GROWTH = 4
_FIRST_RADIUS_KM = 80.0
_MAX_CELLS = 1 << 16


@register_built_in("geohash")
class GeohashNominator(Nominator):
    """Searches a block of 3 x 3 cells, and lowers the precision down to `widest` until it has `limit` items.

    Items from a smaller area score higher. With a `max_distance`, the search continues up to that distance.
    """

    inline: ClassVar[bool] = True

    precision: Precision = 6
    widest: Precision = 4
    order: Literal["newest", "popular"] = "newest"
    min_quality: Annotated[float, Field(ge=0, le=1)] = 0.5
    half_life: Duration | None = None
    max_author_share: Fraction | None = None
    reason: str = "Near you"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max_author_share is not None and self.order != "newest":
            raise ValueError('max_author_share requires order = "newest"')
        return self

    @property
    def precisions(self) -> range:
        return range(self.precision, min(self.widest, self.precision) - 1, -1)

    def nominate(self, context: Context) -> Nominations:
        if context.location is None:
            return NO_NOMINATIONS
        packed = NO_PACKED_NOMINATIONS
        for cells in _generate_search_areas(context, self.precisions):
            if self.order == "newest":
                nominations = self._select_newest(context, cells)
            else:
                nominations = self._select_popular(context, cells)
            area = context.pack_nominations(nominations, self.limit)
            packed = _append_wider_area(packed, area, self.limit) if count_nominations(packed) else area
            if count_nominations(packed) >= self.limit:
                break
        return Nominations.from_packed(packed, context.request_state)

    def _select_newest(self, context: Context, cells: Groups) -> Nominations:
        if self.max_author_share is None:
            return context.newest(cells, self.limit, min_quality=self.min_quality)
        request_state = context.request_state
        packed = pack_newest_with_cap(
            request_state, cells, self.limit, -math.inf, self.min_quality, self.max_author_share
        )
        return Nominations.from_packed(packed, request_state)

    def _select_popular(self, context: Context, cells: Groups) -> Nominations:
        """Select the most popular items in `cells`."""
        rows = context.catalogue.get_members(cells)
        table = context.get_popularity_table(self.half_life or context.profile.long_half_life)
        if len(rows) > ROWS_PER_POPULAR_ROW * self.limit:
            # Dense cells probably contain `limit` items above the table's threshold, so the others need no lookup.
            popular_rows, scores, threshold = table.get_popular_values(rows, context.now)
            nominations = context.best(popular_rows, scores, self.limit, threshold, self.min_quality)
            if count_nominations(context.pack_nominations(nominations, self.limit)) == self.limit:
                return nominations
        return context.best(rows, table.get_values(rows, context.now), self.limit, min_quality=self.min_quality)


def _generate_search_areas(context: Context, precisions: range) -> Iterator[Groups]:
    """Yield the catalogue groups of increasingly large areas around the request's location."""
    for precision in precisions:
        yield find_cell_groups(context.request_state, precision)
    max_distance = _get_max_distance(context.request_state)
    if max_distance == math.inf or context.location is None:
        return
    catalogue = context.catalogue
    radius = 0.0
    precision = catalogue.precisions.start
    max_cells = min(len(catalogue.row_index) + 9, _MAX_CELLS)
    while radius < max_distance:
        radius = min(max(radius * _RADIUS_GROWTH, _FIRST_RADIUS_KM), max_distance)
        keys = find_covering_cells(*context.location, radius, precision, max_cells)
        if not len(keys):  # a scan of all items is cheaper; the eligibility check applies max_distance
            yield ALL_ITEMS_GROUP
            return
        groups = catalogue.group_index.find(keys)
        groups = groups[groups >= 0]
        if not set(groups.tolist()) <= set(find_cell_groups(context.request_state, precisions[-1]).tolist()):
            yield groups


@compile_kernel(REQUEST_STATE, checked=False)
def _get_max_distance(request_state: RequestState) -> float:
    return request_state.eligibility.bounds.max_km


@compile_kernel(REQUEST_STATE, INT, checked=False)
def find_cell_groups(request_state: RequestState, precision: int) -> Groups:
    """Return the groups of the request's cell and of the adjacent cells, with -1 for a cell without items."""
    bounds = request_state.eligibility.bounds
    return find_indices(request_state.lookup.group_table, compute_adjacent_cells(bounds.lat, bounds.lon, precision))


@compile_kernel(BYTES, BYTES, INT, checked=False)
def _append_wider_area(near: PackedNominations, wider: PackedNominations, limit: int) -> PackedNominations:
    """Return the non-empty `near`, then the other rows of `wider` with scores no higher than the last of `near`."""
    near_rows, near_scores = unpack_nominations(near)
    wider_rows, wider_scores = unpack_nominations(wider)
    rows = np.empty(len(near_rows) + len(wider_rows), np.int32)
    scores = np.empty(len(rows))
    near_set = create_hash_table(len(near_rows))
    for i, row in enumerate(near_rows):
        set_value(near_set, mix_bits(row), 1)
        rows[i] = row
        scores[i] = near_scores[i]
    count = len(near_rows)
    for i, row in enumerate(wider_rows):
        if count < limit and not get_value(near_set, mix_bits(row)):
            rows[count] = row
            scores[count] = wider_scores[i]
            count += 1
    min_near_score = near_scores[-1]
    max_wider_score = scores[len(near_rows)] if count > len(near_rows) else min_near_score
    for i in range(len(near_rows), count):
        if max_wider_score > min_near_score > 0:
            scores[i] *= min_near_score / max_wider_score / 2
        else:
            scores[i] = min(scores[i], min_near_score)
    return pack_nominations(rows[:count], scores[:count])
