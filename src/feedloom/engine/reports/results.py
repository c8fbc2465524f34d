"""The result types of `get_report`. Their field names are also those of its JSON."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

GroupBy = Literal["variant", "source", "position"]
Group = str | int | None  # a name, a position from 1, or None for pages without a variant
Interval = tuple[float, float]  # 95% confidence, with the user as the unit


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A variant's rate against the control's."""

    difference: float
    difference_interval: Interval
    lift: float | None  # `difference` over the control's rate, unless that is 0
    p_value: float  # two-sided, with Holm's correction for the number of variants
    is_significant: bool  # `p_value` is below 0.05


@dataclass(frozen=True, kw_only=True)
class ReportRow:
    """One group. A rate is a fraction of the report's `denominator`; it is 0, within (0, 1), if that count is 0."""

    user_count: int
    served_count: int
    impression_count: int
    event_counts: dict[str, int]  # by type
    ctr: float  # the fraction that got an event of positive weight
    ctr_interval: Interval
    event_rates: dict[str, float]  # the fraction that got an event of each type
    event_rate_intervals: dict[str, Interval]
    ctr_comparison: Comparison | None  # for a variant other than the control, if both have a rate
    event_comparisons: dict[str, Comparison]


@dataclass(frozen=True, kw_only=True)
class Report:
    """Engagement with the pages that a surface served from `start` until `end`, in Unix seconds."""

    surface: str
    by: GroupBy
    start: float | None
    end: float | None
    experiment: str | None
    control: str | None  # the variant that the others are compared with
    denominator: Literal["impressions", "served"]
    rows: dict[Group, ReportRow]
    has_sample_ratio_mismatch: bool
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-serializable values. `rows` is a list, and each row has its `group`."""
        return asdict(self) | {"rows": [{"group": group, **asdict(row)} for group, row in self.rows.items()]}
