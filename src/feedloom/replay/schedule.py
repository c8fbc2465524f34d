"""The requests and index builds that a simulator plays."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from feedloom.replay.timeline import LogPosition


class EvaluationRequest(NamedTuple):
    """A feed request, and the ground truth that its page is scored against."""

    position: LogPosition
    user: str | None
    relevant_items: Sequence[str]  # the ids that the user engaged with next
    is_returning: bool = False  # whether the user has an earlier event
    location: tuple[float, float] | None = None
    context_items: Sequence[str] = ()
    labels: Mapping[str, Collection[str]] | None = None  # by impressed item: the types of the events that followed


@dataclass(frozen=True)
class ReplaySchedule:
    """Both lists are in time order."""

    requests: list[EvaluationRequest]
    build_positions: list[LogPosition]
