"""A gravity model: the items around the request's location, scored by popularity over squared distance."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations, pack_top_k
from feedloom.components.registry import register_built_in
from feedloom.config import Duration
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.geo import compute_haversine_km
from feedloom.index.popularity import scale_into
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.simd import prefetch_element
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Groups, Rows, Scores
from feedloom.nomination.geohash import GeohashNominator

_PREFETCH_DISTANCE = 24  # rows


@register_built_in("gravity")
class GravityNominator(GeohashNominator):
    """Scores the items of `geohash`'s cells by `(popularity + 0.1) / (1 + (distance_km / radius) ** 2)`."""

    inline: ClassVar[bool] = True

    order: Literal["popular"] = "popular"
    radius: Annotated[float, Field(ge=0.001, le=20_000)] = 0.1
    half_life: Duration | None = 90 * 86400.0
    reason: str = "Popular near you"

    def _select_popular(self, context: Context, cells: Groups) -> Nominations:
        rows = context.catalogue.get_members(cells)
        table = context.get_popularity_table(self.half_life)
        decay_factor = table.get_decay_factor(context.now)
        request_state = context.request_state
        packed = _select_items(request_state, rows, table.sums, decay_factor, self.radius, self.limit, self.min_quality)
        return Nominations.from_packed(packed, request_state)


@compile_kernel(REQUEST_STATE, INT32_ARRAY, FLOAT64_ARRAY, FLOAT, FLOAT, INT, FLOAT, checked=False)
def _select_items(
    request_state: RequestState,
    rows: Rows,
    popularity_sums: Scores,
    decay_factor: float,
    radius_km: float,
    limit: int,
    min_quality: float,
) -> PackedNominations:
    """Return the best `limit` eligible `rows`, for a user at the request's location."""
    items = request_state.eligibility.items
    bounds = request_state.eligibility.bounds
    popularity = np.empty(len(rows))
    scale_into(popularity_sums, rows, decay_factor, popularity)
    scores = np.empty(len(rows))
    for i, row in enumerate(rows):
        prefetch_element(items, rows[min(i + _PREFETCH_DISTANCE, len(rows) - 1)])
        distance_km = compute_haversine_km(bounds.lat, bounds.lon, items[row].lat, items[row].lon)
        scores[i] = (popularity[i] + 0.1) / (1 + (distance_km / radius_km) ** 2)
    return pack_top_k(request_state, rows, scores, -np.inf, limit, min_quality)
