"""Pins and supplied lists: the sources of a pass that come from the configuration or the caller."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedloom.components.context import Context
from feedloom.engine.compiled_surface import PINNED, SUPPLIED
from feedloom.engine.passes import PassPlan, PipelineResult
from feedloom.filtering.nominations import pack_nominations
from feedloom.kernels.types import NO_ROWS, Rows
from feedloom.ranking.rerank import SlotAllocation


def add_pins(context: Context, plan: PassPlan, pins: Mapping[str, int]) -> PassPlan:
    """Return `plan` with a source for `pins`: item id to position, from 1. The last pin of a position is used."""
    limit = context.request.limit
    ids_by_position = {position - 1: item_id for item_id, position in pins.items() if position <= limit}
    pinned_rows = np.full(limit, -1, np.int32)
    pinned_rows[list(ids_by_position)] = context.catalogue.find(ids_by_position.values())
    plan = _add_fixed_source(context, plan, PINNED, "Pinned", dict.fromkeys(ids_by_position.values(), 1.0))
    return replace(plan, allocation=plan.allocation._replace(pins=pinned_rows))


def add_supplied_list(context: Context, plan: PassPlan, scores: Mapping[str, float]) -> PassPlan:
    """Return `plan` restricted to the item ids in `scores`. Shares and reserved slots do not apply to such a list."""
    plan = _add_fixed_source(context, plan, SUPPLIED, "Ranked for you", scores)
    return replace(plan, allocation=SlotAllocation(pins=plan.allocation.pins), required_source=len(plan.names) - 1)


def _add_fixed_source(
    context: Context, plan: PassPlan, name: str, reason: str, scores: Mapping[str, float]
) -> PassPlan:
    """Return `plan` with one more source, whose eligible items the merger must all keep."""
    quotas = plan.quotas if len(plan.quotas) else np.zeros(len(plan.names), np.int64)
    nominations = pack_nominations(*context.best_of(scores, len(scores)))
    return replace(
        plan,
        fixed_nominations={**plan.fixed_nominations, len(plan.names): nominations},
        names=[*plan.names, name],
        reasons=[*plan.reasons, reason],
        weights=np.append(plan.weights, 1.0),
        quotas=np.append(quotas, len(scores)),
    )


def restore_pin_positions(passes: Sequence[PipelineResult], pinned_rows: Rows) -> list[PipelineResult]:
    """Move pins back to their positions, after later passes have filled a page on which they had moved forward.

    Returns `passes` with no selected rows, followed by one copy of a pass for each entry, in page order.
    """
    positions_by_row = {row: position for position, row in enumerate(pinned_rows.tolist())}
    entries = []
    pinned_entries = {}
    for result in passes:
        for index, row in enumerate(result.rows.tolist()):
            entry = replace(result, page_indices=result.page_indices[[index]], rows=result.rows[[index]])
            if row in positions_by_row:
                pinned_entries[positions_by_row[row]] = entry
            else:
                entries.append(entry)
    for position in sorted(pinned_entries):
        entries.insert(position, pinned_entries[position])
    return [*(replace(result, page_indices=NO_ROWS, rows=NO_ROWS) for result in passes), *entries]
