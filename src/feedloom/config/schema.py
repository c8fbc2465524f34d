"""The configuration schema. Nominators, filters, rankers and rules declare their own options."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from feedloom.config.conditions import parse_where
from feedloom.config.events import EventWeight
from feedloom.config.predictors import MatrixSettings, PredictorSettings
from feedloom.config.types import Count, Duration, Fraction, Name, Settings, Weight
from feedloom.errors import InputError

IMPRESSION = "impression"
SERVED = "served"  # the page log's type for an item that may not have been seen; ignored unless `events` declares it
MAX_PAGE_SIZE = 1000
Table = dict[str, Any]
Position = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]


class ExposureSettings(Settings):
    window: Annotated[Duration, Field(ge=1)] = 30 * 86400.0
    error_rate: Annotated[float, Field(ge=1e-9, le=0.5)] = 0.01
    hold: Duration = 1800.0


class AttributionSettings(Settings):
    """An event is attributed to the latest page that served its item to its user, at most `window` before it."""

    enabled: bool = True  # whether pages and impressions are stored and counted
    window: Annotated[Duration, Field(ge=1, le=365 * 86400)] = 86400.0


class RetentionSettings(Settings):
    """How long source data is retained. None means indefinitely."""

    events: Duration | None = None
    items: Duration | None = None
    removals: Duration | None = None  # counted from the deletion of the item's record; None means as long as `items`
    feedback: Annotated[Duration, Field(ge=3600, le=3650 * 86400)] = 30 * 86400.0  # of users' pages and impressions

    def get_feedback_seconds(self) -> float:
        """Return the retention period of pages and impressions, which is no longer than that of events."""
        return self.feedback if self.events is None else min(self.feedback, self.events)


class EmbeddingSettings(Settings):
    model: Annotated[str, Field(min_length=1, max_length=4096)] | None = None  # a hub name or a directory


class EngineMatrixSettings(MatrixSettings):
    weight: Weight = 1.0
    shrink: Weight = 0.0
    min_common: Count = 1
    max_set_size: Annotated[int, Field(ge=2)] = 1000


class SimilaritySettings(Settings):
    items: dict[Literal["users", "tags", "author"], EngineMatrixSettings]
    authors: dict[Literal["users"], EngineMatrixSettings]


class Boost(Settings):
    """Multiplies the ranker's score of one item, of an author's items, or of the items with a tag."""

    factor: Annotated[float, Field(gt=0, le=1e6)]
    item: str | None = None
    author: str | None = None
    tag: str | None = None

    @model_validator(mode="after")
    def _check_single_target(self) -> Self:
        if [self.item, self.author, self.tag].count(None) != 2:
            raise ValueError("give exactly one of item, author and tag")
        return self


class RerankSettings(Settings):
    max_per_author: Count | None = None
    max_per_tag: Count | None = None
    max_per_attribute: dict[Annotated[str, Field(min_length=1)], Count] = Field(default_factory=dict)
    max_author_share: Fraction | None = None
    interest_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    deduplicate: bool = False
    author_spacing: Annotated[int, Field(ge=0, le=MAX_PAGE_SIZE)] = 0
    tag_spacing: Annotated[int, Field(ge=0, le=MAX_PAGE_SIZE)] = 0
    diversity: Annotated[float, Field(ge=0, le=1)] = 0.0
    diversity_method: Literal["mmr", "dpp"] = "mmr"
    pins: dict[str, Position] = Field(default_factory=dict)
    boosts: list[Boost] = Field(default_factory=list)
    rules: dict[Name, Table] = Field(default_factory=dict)


class FrequencyCap(Settings):
    """One user gets one item at most `count` times in any period of `window` seconds."""

    count: Annotated[int, Field(ge=1, le=1000)]
    window: Annotated[Duration, Field(ge=1, le=365 * 86400)]


class SurfaceSettings(Settings):
    exposure: Literal["served", "impressed", "off"] = "served"
    exposure_scope: Name | None = None  # surfaces with the same scope share an exposure filter
    candidates: Count = 500
    repeats: bool = False
    frequency_cap: FrequencyCap | None = None
    include_own: bool = False
    where: Table | None = None
    max_age: Duration | None = None
    max_distance: Annotated[float, Field(gt=0)] | None = None
    fallback: list[str] = Field(default_factory=list)
    nominators: Annotated[dict[Name, Table], Field(max_length=48)] = Field(default_factory=dict)
    filters: dict[Name, Table] = Field(default_factory=dict)
    ranker: Table = Field(default_factory=dict)
    rerank: RerankSettings = RerankSettings()
    fitted_until: float | None = None  # Unix seconds: the exclusive end of `fit`'s training window
    experiment: Name | None = None  # salts the assignment of users to `variants`
    variants: dict[Name, VariantSettings] = Field(default_factory=dict)

    @field_validator("where")
    @classmethod
    def _check_where(cls, where: Table | None) -> Table | None:
        try:
            parse_where(where or {})
        except InputError as error:
            raise ValueError(str(error)) from None
        return where


class VariantSettings(SurfaceSettings):
    """The settings of one A/B test variant. `traffic` is its relative share of users."""

    traffic: Weight = 1.0


class Config(Settings):
    events: dict[Annotated[str, Field(min_length=1, max_length=64)], EventWeight]
    exposure: ExposureSettings = ExposureSettings()
    attribution: AttributionSettings = AttributionSettings()
    retention: RetentionSettings = RetentionSettings()
    embeddings: EmbeddingSettings = EmbeddingSettings()
    similarity: SimilaritySettings
    surfaces: dict[Name, SurfaceSettings]
    predictors: dict[str, PredictorSettings] = Field(default_factory=dict)
