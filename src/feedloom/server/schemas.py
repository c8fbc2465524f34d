"""Request and response schemas of the engine's routes.

These models check names, JSON types and the length of every list and mapping. Each collection stops at its first
invalid entry, so the number of validation errors does not grow with the body. The engine checks values: the bounds
passed to `make_documented_field` are for OpenAPI only, and come from the engine's constants.
"""

from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, WithJsonSchema, model_validator
from pydantic_core import core_schema

from feedloom.config.schema import MAX_PAGE_SIZE
from feedloom.engine.arguments import MAX_EXCLUDED, MAX_LIST_LENGTH
from feedloom.engine.baskets import MAX_BASKET
from feedloom.engine.mutes import MAX_MUTE_COUNTS
from feedloom.records import (
    DEFAULT_EVENT_TYPE,
    MAX_DIMENSION,
    MAX_ID_LENGTH,
    MAX_LABELS,
    MAX_TEXT_LENGTH,
    MAX_TITLE_LENGTH,
    parse_json_time,
)
from feedloom.server.settings import MAX_BATCH_SIZE


def make_documented_field(description: str | None = None, **bounds: Any) -> Any:
    """Return a field annotation whose `description` and JSON Schema `bounds` appear in OpenAPI but are not enforced."""
    return Field(description=description, json_schema_extra=bounds)


def limit_length(max_length: int) -> Any:
    """Annotate a list or mapping to accept `max_length` entries and to stop at the first invalid one."""
    return Field(max_length=max_length, fail_fast=True)


def _parse_time(value: object) -> object:
    """Convert a JSON timestamp for the engine. Raises `ValueError` if it is invalid."""
    if isinstance(value, (list, dict)):
        raise ValueError("should be Unix seconds or a time like 2025-06-01T12:00:00Z")
    return parse_json_time(value)


# One error for both members of the union.
_ID_SCHEMA = core_schema.union_schema(
    [core_schema.is_instance_schema(str), core_schema.int_schema(strict=True)],
    custom_error_type="id_type",
    custom_error_message="must be a string or an integer",
)
_STRING_ID_SCHEMA = {"type": "string", "minLength": 1, "maxLength": MAX_ID_LENGTH}
Id = Annotated[
    Any,
    GetPydanticSchema(lambda *_: _ID_SCHEMA.copy()),
    WithJsonSchema({"anyOf": [_STRING_ID_SCHEMA, {"type": "integer"}]}),
]
OptionalId = Annotated[
    Any,
    GetPydanticSchema(lambda *_: core_schema.nullable_schema(_ID_SCHEMA.copy())),
    WithJsonSchema({"anyOf": [_STRING_ID_SCHEMA, {"type": "integer"}, {"type": "null"}]}),
]
Timestamp = Annotated[
    Any,
    BeforeValidator(_parse_time),
    WithJsonSchema({"type": ["number", "string", "null"], "description": "Unix seconds, or ISO 8601 with an offset."}),
]
EventType = Annotated[
    str,
    BeforeValidator(lambda value: DEFAULT_EVENT_TYPE if value is None else value),
    WithJsonSchema({"type": ["string", "null"]}),
]
MAX_FEED_USERS = 256  # in one request to `feed_many`
MAX_FEED_ENTRIES = 100 * MAX_FEED_USERS  # in its response
_MAX_FIELD_COUNT = 64  # exceeds the field count of every model
T = TypeVar("T")  # a `type` statement would give each batch a separate name in the OpenAPI schema
Batch = Annotated[list[T], limit_length(MAX_BATCH_SIZE)]
BoundedMapping = Annotated[dict[str, T], limit_length(MAX_LIST_LENGTH)]
Baskets = Annotated[dict[str, Annotated[list[Id], limit_length(MAX_BASKET)]], limit_length(MAX_BATCH_SIZE)]
Ids = Annotated[list[Id], limit_length(MAX_LIST_LENGTH)]
AttributeValues = str | int | float | bool | Annotated[list[str | int | float | bool], limit_length(MAX_LABELS)]
Attributes = Annotated[dict[str, AttributeValues], limit_length(MAX_LABELS)]
AttributeReference = Annotated[dict[Literal["user", "request"], str], limit_length(1)]
Operator = Literal["any", "all", "not", "gt", "gte", "lt", "lte", "user", "request"]
AttributeCondition = (
    AttributeValues
    | Annotated[dict[Operator, AttributeValues | AttributeReference], limit_length(len(get_args(Operator)))]
)
AttributeUpdates = Annotated[
    dict[str, Annotated[dict[str, AttributeValues | None], limit_length(2 * MAX_LABELS)]], limit_length(MAX_BATCH_SIZE)
]


class Schema(BaseModel):
    """Base class of request bodies: types are strict and unknown fields are rejected."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _truncate_unknown_fields(cls, value: object) -> object:
        """Keep only the first unknown key of an oversized object, since `extra="forbid"` reports each one."""
        if type(value) is not dict or len(value) <= _MAX_FIELD_COUNT:
            return value
        fields = cls.model_fields
        unknown_key = next(key for key in value if key not in fields)
        return {key: value[key] for key in (*fields, unknown_key) if key in value}

    def to_arguments(self) -> dict[str, Any]:
        """Return the fields present in the body as keyword arguments, so the callee's defaults apply."""
        return self.model_dump(exclude_unset=True)


class EmptyRequest(Schema):
    pass


class Item(Schema):
    id: Id
    author: OptionalId = None
    created: Timestamp = None
    lat: Annotated[float, make_documented_field(minimum=-90, maximum=90)] | None = None
    lon: Annotated[float, make_documented_field(minimum=-180, maximum=180)] | None = None
    tags: Annotated[list[Id], limit_length(MAX_LABELS)] | None = None
    quality: Annotated[float, make_documented_field(minimum=0, maximum=1)] | None = None
    title: Annotated[str, make_documented_field(maxLength=MAX_TITLE_LENGTH)] | None = None
    expires: Timestamp = None
    attributes: Attributes | None = None
    original: Annotated[OptionalId, make_documented_field("The item that this one reposts.")] = None
    text: Annotated[str, make_documented_field("A description or body.", maxLength=MAX_TEXT_LENGTH)] | None = None
    embedding: Annotated[list[float], limit_length(MAX_DIMENSION)] | None = None


class Event(Schema):
    user: Id
    item: Id
    type: EventType = DEFAULT_EVENT_TYPE
    time: Timestamp = None
    value: Annotated[float | None, make_documented_field("A finite number, such as a rating.")] = None


class Follow(Schema):
    user: Id
    author: Id


class Boost(Schema):
    """A score multiplier for exactly one of `item`, `author` and `tag`."""

    factor: float
    item: OptionalId = None
    author: OptionalId = None
    tag: OptionalId = None


class FeedOptions(Schema):
    surface: str = "home"
    limit: Annotated[int, make_documented_field(minimum=0, maximum=MAX_PAGE_SIZE)] = 20
    location: (
        Annotated[list[float], limit_length(2), make_documented_field("Latitude and longitude.", minItems=2)] | None
    ) = None
    items: Annotated[Ids | None, make_documented_field("The item on screen, or the cart.")] = None
    exclude: Annotated[list[Id], limit_length(MAX_EXCLUDED)] | None = None
    tags: Annotated[Ids | None, make_documented_field("Keeps items with any of these tags.")] = None
    exclude_tags: Annotated[Ids | None, make_documented_field("Excludes items with any of these tags.")] = None
    since: Timestamp = None
    request_attributes: Attributes | None = None
    cursor: str | None = None
    request_id: Annotated[OptionalId, make_documented_field("Idempotency key: a retry returns the same page.")] = None
    variant: Annotated[str | None, make_documented_field("Forces this variant. Reports omit the page.")] = None
    peek: Annotated[bool, make_documented_field("Change no state.")] = False
    where: BoundedMapping[AttributeCondition] | None = None
    max_distance: Annotated[float, make_documented_field("Kilometres from `location`.", minimum=0)] | None = None
    interests: Ids | None = None
    weights: Annotated[BoundedMapping[float] | None, make_documented_field("Nominators' weights for this request.")] = (
        None
    )
    pins: Annotated[BoundedMapping[int] | None, make_documented_field("Items and their positions, from 1.")] = None
    boosts: Annotated[list[Boost], limit_length(MAX_LIST_LENGTH)] | None = None


class FeedRequest(FeedOptions):
    user: Annotated[OptionalId, make_documented_field("Null means an anonymous user; no state is stored.")] = None

    def to_arguments(self) -> dict[str, Any]:
        return {"user": None} | super().to_arguments()


class FeedManyRequest(FeedOptions):
    users: Annotated[list[Id], limit_length(MAX_FEED_USERS)]


class RankRequest(FeedRequest):
    ids: Annotated[
        Ids | BoundedMapping[float],
        make_documented_field("Item ids, or a map from id to score. `limit` defaults to all."),
    ]
    peek: bool = True


class WhyRequest(FeedRequest):
    item: Id


class ItemIdsRequest(Schema):
    ids: Batch[Id]


class UserRequest(Schema):
    user: Id


class ExposureRequest(UserRequest):
    exposure_scope: Annotated[str | None, make_documented_field("The `exposure_scope` of a surface.")] = None


class UserItemsRequest(ExposureRequest):
    ids: Batch[Id]


class RelationshipRequest(UserRequest):
    authors: Batch[Id]


class InterestsRequest(UserRequest):
    tags: Ids


class UserAttributesRequest(UserRequest):
    attributes: Attributes


class MuteRequest(UserRequest):
    authors: Annotated[list[Id], limit_length(MAX_MUTE_COUNTS["authors"])] = []
    tags: Annotated[list[Id], limit_length(MAX_MUTE_COUNTS["tags"])] = []
    words: Annotated[list[str], limit_length(MAX_MUTE_COUNTS["words"])] = []
    reposts_by: Annotated[list[Id], limit_length(MAX_MUTE_COUNTS["reposts_by"])] = []


class AudienceRequest(Schema):
    author: Id
    audience: Literal["public", "followers", "nobody"]


class BuildRequest(Schema):
    wait: Annotated[bool, make_documented_field("Whether to wait for a running build. If false, `built` is false.")] = (
        True
    )


class OkResponse(BaseModel):
    ok: bool = True


class Entry(BaseModel):
    id: str
    score: float
    sources: dict[str, float]
    reason: str


class PageResponse(BaseModel):
    entries: list[Entry]
    cursor: str | None
    degraded: list[str] = Field(description="The components that failed and were skipped.")
    surface: str
    variant: str | None
    repeated: bool = Field(description="Whether the page was already served for this `request_id`.")
    config_version: str | None = Field(description="Identifies the configuration that made the page.")


class UserPage(BaseModel):
    user: str
    page: PageResponse


class FeedManyResponse(BaseModel):
    pages: list[UserPage]


class ExplanationResponse(BaseModel):
    item: str
    stage: str
    rule: str | None
    detail: str
    explanation: str
    sources: dict[str, float]
    merged: float | None
    score: float | None
    rank: int | None
    position: int | None
