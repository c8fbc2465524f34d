"""The re-ranker's entry point, which collects the inputs of the selection and allocates its state."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from feedloom.components.candidates import RANK_MATRIX, Candidates, RankMatrix
from feedloom.components.context import Context
from feedloom.config.schema import RerankSettings
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.filtering.staleness import compute_stale_time
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import (
    BOOL,
    FLOAT,
    FLOAT64_ARRAY,
    INT,
    INT32_ARRAY,
    INT64_ARRAY,
    NO_ROWS,
    Groups,
    Indices,
    Rows,
)
from feedloom.ranking.rerank.attribute_caps import GroupCaps, find_unresolved_rows, get_group_caps, resolve_group_caps
from feedloom.ranking.rerank.constraints import create_constraint_state
from feedloom.ranking.rerank.page_filling import SelectionState, fill_page, fill_rejections
from feedloom.ranking.rerank.quotas import create_quotas
from feedloom.ranking.rerank.rejections import RejectionCodes
from feedloom.ranking.rerank.settings import SELECTION_SETTINGS, SelectionSettings
from feedloom.ranking.rerank.similarity import (
    CONTENT_ARRAYS,
    NO_CONTENT,
    ContentArrays,
    ItemContent,
    get_content_arrays,
)
from feedloom.ranking.rerank.slots import SlotAllocation
from feedloom.ranking.rerank.strategies import create_strategy_state


class PageSelection(NamedTuple):
    """The result of `Reranker.select_page`."""

    indices: Indices  # the selected candidates, in page order
    rows: Rows  # their catalogue rows
    reason_sources: Indices  # by candidate: the owner of the slot or share that selected it, or else its main source
    rejections: RejectionCodes  # by rank; `NOT_REJECTED` if selected. Empty unless `with_rejections` was set.
    unresolved_rows: Rows  # those on the page whose attribute caps were unknown to the selection


class Reranker:
    """Selects pages under one surface's `rerank` settings."""

    def __init__(self, config: RerankSettings) -> None:
        self.settings = SelectionSettings.from_config(config)
        self._max_per_attribute = config.max_per_attribute
        self._compares_items = config.deduplicate or config.diversity > 0
        # A caller who supplies the list expects each of its items back.
        self._supplied_settings = self.settings._replace(deduplicate=False, interest_share=0.0)

    def select_page(
        self,
        context: Context,
        candidates: Candidates,
        order: Indices,
        allocation: SlotAllocation,
        placed_rows: Rows,
        with_rejections: bool,
    ) -> PageSelection:
        """Select the candidates that follow `placed_rows`, on a page of at most the request's `limit` items in all.

        `order` has the indices of the eligible candidates, best first. `with_rejections` checks every candidate against
        the finished page, which costs about as much as the selection.
        """
        request = context.request
        settings = self.settings if request.supplied is None else self._supplied_settings
        declared_tags = NO_ROWS
        if settings.interest_share and (interests := context.interests()):
            declared_tags = context.catalogue.tags(interests)
        arguments = (
            context.request_state,
            candidates.rows,
            candidates.ranks,
            candidates.main_sources,
            order,
            settings,
            (*allocation,),
            get_content_arrays(context.catalogue) if self._compares_items else NO_CONTENT,
            declared_tags,
            context.profile.evidence,
            placed_rows,
            request.limit,
            with_rejections,
        )
        if self._max_per_attribute:
            return self._select_with_attribute_caps(context, arguments)
        return PageSelection._make(_select_page(*arguments, NO_ROWS))

    def _select_with_attribute_caps(self, context: Context, arguments: tuple[Any, ...]) -> PageSelection:
        """Repeat the selection until the caps of all its rows were known beforehand, even with concurrent requests."""
        caps = get_group_caps(context.catalogue, self._max_per_attribute)
        resolved_rows: set[int] = set()
        while True:
            selection = PageSelection._make(_select_page(*arguments, caps))  # type: ignore[call-arg]
            new_rows = selection.unresolved_rows.tolist()
            if resolved_rows.issuperset(new_rows):
                return selection
            resolve_group_caps(context.catalogue, self._max_per_attribute, caps, selection.unresolved_rows)
            resolved_rows.update(new_rows)


_CANDIDATE_TYPES = INT32_ARRAY, RANK_MATRIX, INT32_ARRAY, INT32_ARRAY
_ALLOCATION_ARRAYS = types.Tuple([INT64_ARRAY, FLOAT64_ARRAY, INT64_ARRAY, INT32_ARRAY, FLOAT64_ARRAY])


@compile_kernel(
    REQUEST_STATE,
    *_CANDIDATE_TYPES,
    SELECTION_SETTINGS,
    _ALLOCATION_ARRAYS,
    CONTENT_ARRAYS,
    INT32_ARRAY,
    FLOAT,
    INT32_ARRAY,
    INT,
    BOOL,
    INT32_ARRAY,
    checked=False,
)
def _select_page(
    request_state: RequestState,
    rows: Rows,
    source_ranks: RankMatrix,
    main_sources: Indices,
    order: Indices,
    settings: SelectionSettings,
    allocation_arrays: Any,
    content_arrays: ContentArrays,
    declared_tags: Groups,
    evidence: float,
    placed_rows: Rows,
    limit: int,
    with_rejections: bool,
    attribute_caps: GroupCaps,
) -> tuple[Indices, Rows, Indices, RejectionCodes, Rows]:
    """Allocate the state, run the selection and return the fields of `PageSelection`."""
    allocation = SlotAllocation(*allocation_arrays)
    content = ItemContent(request_state.eligibility.items, request_state.eligibility.memberships, *content_arrays)
    quota_limit = 0 if len(placed_rows) else limit  # only the pass that starts a page has quotas
    quotas = create_quotas(request_state, allocation.min_shares, declared_tags, settings.interest_share, quota_limit)
    state = SelectionState(
        rows=rows,
        source_ranks=source_ranks,
        reason_sources=main_sources.copy(),
        order=order,
        is_exhausted=np.zeros(len(order), np.bool_),
        page_rows=np.empty(limit, np.int32),
        pinned_ranks=np.full(limit, -1, np.int32),
        fill_counts=np.zeros(len(allocation.shares), np.float64),
        quotas=quotas,
        stale_time=compute_stale_time(request_state, evidence) if len(quotas) else -np.inf,
        allocation=allocation,
        constraints=create_constraint_state(
            settings, content, attribute_caps, rows, order, placed_rows, limit, len(allocation.pins)
        ),
        strategy=create_strategy_state(settings, content, len(order), limit),
    )
    selected_ranks = np.empty(limit, np.int32)
    selected_count = fill_page(state, placed_rows, selected_ranks)
    rejections = np.empty(len(order) if with_rejections else 0, np.int8)
    if with_rejections:
        fill_rejections(state, selected_ranks[:selected_count], rejections)
    indices = np.empty(selected_count, np.int32)
    for index in range(selected_count):
        indices[index] = order[selected_ranks[index]]
    selected_rows = state.page_rows[len(placed_rows) : len(placed_rows) + selected_count]
    # Checked here, under the GIL, so that no other request resolves a cap between the selection and the check.
    checked_rows = state.page_rows[: len(placed_rows) + selected_count if len(attribute_caps) else 0]
    unresolved_rows = find_unresolved_rows(content.items, content.memberships, attribute_caps, checked_rows)
    return indices, selected_rows, state.reason_sources, rejections, unresolved_rows
