"""The results of an offline evaluation. Field names are JSON keys, and docs/replay.md defines each metric."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from feedloom.replay.schedule import EvaluationRequest


@dataclass(frozen=True)
class SegmentMetrics:
    """Mean accuracy over a subset of the requests."""

    requests: int
    ndcg: float
    hit_rate: float
    mrr: float


@dataclass(frozen=True)
class NominatorMetrics:
    """One nominator's contribution to the pages."""

    name: str
    recall: float  # fraction of the relevant items that it nominated
    unique_hits: int  # relevant items on a page that no other nominator returned
    overlap: float | None  # fraction of its nominations that another nominator also returned
    share: float  # fraction of the page entries to whose merged score it contributed most
    loss: float  # decrease in mean NDCG when it is removed
    missing_input: str | None = None  # data that it reads and the log lacks, which makes the metrics meaningless


@dataclass(frozen=True)
class ExposureMetrics:
    """The effects of exposure filtering and of the `cache` nominator in session mode."""

    repeat_rate: float  # fraction of the entries that the user had been shown within the exposure window
    false_positive_losses: int  # relevant items excluded by a Bloom filter false positive
    cache_share: float  # fraction of the entries that a `cache` nominator returned
    cache_hits: int  # relevant items among those entries


@dataclass(frozen=True)
class Result:
    """The metrics of one configuration or baseline."""

    name: str
    baseline: bool
    ndcg: float
    hit_rate: float
    mrr: float
    ndcg_interval: tuple[float, float]
    new_users: SegmentMetrics | None
    returning_users: SegmentMetrics | None
    coverage: float | None
    diversity: float | None
    novelty: float | None
    freshness: float | None
    author_concentration: float | None
    short_pages: float
    latency_p50_ms: float = field(compare=False)
    latency_p99_ms: float = field(compare=False)
    nominators: list[NominatorMetrics]
    funnel: dict[str, int]
    session: ExposureMetrics | None
    pages: list[list[str]] = field(repr=False)  # the ids served for each of `Report.evaluation_requests`


@dataclass(frozen=True)
class Comparison:
    """The NDCG of `name` minus that of `against`. It is `real` if its 95% interval excludes zero."""

    name: str
    against: str
    difference: float
    interval: tuple[float, float]
    real: bool


@dataclass(frozen=True)
class Report:
    """The return value of `replay`."""

    results: list[Result]  # the given configurations, then the baselines
    comparisons: list[Comparison]
    surface: str
    mode: str
    limit: int
    seed: int
    requests: int
    users: int
    start: float | None  # the times of the first and last request, unless the baskets have none
    end: float | None
    records: dict[str, int]
    undated: dict[str, int]
    notes: list[str]
    evaluation_requests: list[EvaluationRequest] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON-serialisable data, without the requests and their pages."""
        # Empty the large lists first, because `asdict` makes a deep copy.
        results = [replace(result, pages=[]) for result in self.results]
        data = asdict(replace(self, evaluation_requests=[], results=results))
        del data["evaluation_requests"]
        for result in data["results"]:
            del result["pages"]
        return data
