"""Sums attributed rows by group, a batch of users at a time, so that memory does not grow with the traffic."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from feedloom.engine.attributed_rows import AttributedRows
from feedloom.engine.reports.results import Group, GroupBy
from feedloom.engine.reports.statistics import Rate
from feedloom.kernels.types import Floats, Mask, Words
from feedloom.storage.feedback_rows import POSITION_COUNT
from feedloom.storage.pages import PageLayout, Traffic

# The denominators of a rate.
SERVED_BASIS = 0
IMPRESSION_BASIS = 1
ANY_POSITIVE_TYPE = -1  # in place of a type code: any event of positive weight


def _create_sums() -> Floats:
    """Return zeros of shape (basis, 3). See `Rate.from_sums`."""
    return np.zeros((2, 3))


@dataclass
class GroupSums:
    trial_sums: Floats = field(default_factory=_create_sums)
    success_sums: defaultdict[int, Floats] = field(default_factory=lambda: defaultdict(_create_sums))  # by type code
    event_counts: Counter[int] = field(default_factory=Counter)  # by type code

    def compute_rate(self, basis: int, type_code: int) -> Rate:
        return Rate.from_sums(self.trial_sums[basis], self.success_sums[type_code][basis])


class ReportAggregator:
    """Sums the pages of `surface` from `start_ms` until `end_ms`, and of `experiment` unless that is None.

    Variants of different experiments are different groups. Pages with a forced variant are omitted.
    """

    def __init__(self, surface: str, by: GroupBy, start_ms: float, end_ms: float, experiment: str | None) -> None:
        self._surface = surface
        self._by = by
        self._start_ms = start_ms
        self._end_ms = end_ms
        self._experiment = experiment
        self.sums: defaultdict[tuple[str | None, Group], GroupSums] = defaultdict(GroupSums)  # by experiment and group
        # The number of users of each variant, by experiment and traffic split.
        self.user_counts: defaultdict[tuple[str | None, Traffic], Counter[str | None]] = defaultdict(Counter)
        self.latest_layout: PageLayout | None = None
        self.surfaces: set[str] = set()  # all that have stored a page
        self._latest_ms = -1

    def add_rows(self, rows: AttributedRows) -> None:
        self.surfaces.update(layout.surface for layout in rows.layouts.values())
        layouts = {
            layout_id: layout
            for layout_id, layout in rows.layouts.items()
            if layout.surface == self._surface and self._experiment in (None, layout.experiment)
        }
        is_in_range = (rows.times_ms >= self._start_ms) & (rows.times_ms < self._end_ms)
        is_included = is_in_range & ~rows.is_forced & np.isin(rows.layout_ids, list(layouts))
        if is_included.any():
            self._count_assigned_users(rows, is_included & (rows.positions == 1), layouts)
            self._add_sums(rows, is_included, *self._assign_groups(rows, is_included, layouts))

    def _count_assigned_users(self, rows: AttributedRows, is_page: Mask, layouts: dict[int, PageLayout]) -> None:
        layout_ids = rows.layout_ids[is_page]
        times_ms = rows.times_ms[is_page]
        latest = times_ms.argmax()
        layout = layouts[layout_ids[latest]]
        if self.latest_layout is None or times_ms[latest] > self._latest_ms:
            self._latest_ms = times_ms[latest]
            self.latest_layout = layout
        assignments = set()
        for pair in np.unique(rows.user_indices[is_page] << 32 | layout_ids).tolist():
            layout = layouts[pair & 0xFFFFFFFF]
            assignments.add((pair >> 32, layout.experiment, layout.traffic, layout.variant))
        for _, experiment, traffic, variant in assignments:
            self.user_counts[experiment, traffic][variant] += 1

    def _assign_groups(
        self, rows: AttributedRows, is_included: Mask, layouts: dict[int, PageLayout]
    ) -> tuple[list[GroupSums], Words]:
        """Return the sums of the groups in `rows`, and each included row's index into them."""
        details = rows.positions if self._by == "position" else rows.sources * (self._by == "source")
        codes, code_indices = np.unique((rows.layout_ids * POSITION_COUNT + details)[is_included], return_inverse=True)
        group_indices: dict[tuple[str | None, Group], int] = {}
        indices_by_code = []
        for code in codes.tolist():
            layout_id, detail = divmod(code, POSITION_COUNT)
            layout = layouts[layout_id]
            key: tuple[str | None, Group] = layout.experiment, layout.variant
            if self._by != "variant":
                key = None, detail if self._by == "position" else layout.sources[detail]
            indices_by_code.append(group_indices.setdefault(key, len(group_indices)))
        return [self.sums[key] for key in group_indices], np.array(indices_by_code)[code_indices]

    def _add_sums(self, rows: AttributedRows, is_included: Mask, groups: list[GroupSums], group_indices: Words) -> None:
        shape = len(groups), len(rows.users)
        cells = group_indices * shape[1] + rows.user_indices[is_included]
        impression_counts = rows.impression_counts[is_included]

        def sum_by_cell(weights: Words | Mask | None) -> Floats:
            return np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape).astype(float)

        trials = np.stack([sum_by_cell(None), sum_by_cell(impression_counts)], axis=1)  # shape (group, basis, user)
        for sums, values in zip(groups, np.stack([trials > 0, trials, trials**2], axis=2).sum(axis=3), strict=True):
            sums.trial_sums += values
        for type_code in (ANY_POSITIVE_TYPE, *np.unique(rows.event_type_codes).tolist()):
            has_event = rows.is_engaged[is_included]
            if type_code != ANY_POSITIVE_TYPE:
                event_indices = rows.event_indices[rows.event_type_codes == type_code]
                event_counts = np.bincount(event_indices, minlength=len(is_included))[is_included]
                has_event = event_counts > 0
                for sums, count in zip(groups, sum_by_cell(event_counts).sum(axis=1).tolist(), strict=True):
                    sums.event_counts[type_code] += int(count)
            successes = np.stack([sum_by_cell(has_event), sum_by_cell(has_event & (impression_counts > 0))], axis=1)
            moments = np.stack([successes, successes**2, successes * trials], axis=2).sum(axis=3)
            for sums, values in zip(groups, moments, strict=True):
                sums.success_sums[type_code] += values
