"""Request and response schemas of the Predictor routes."""

from typing import Annotated

from pydantic import BaseModel

from feedloom.server.schemas import (
    Batch,
    BoundedMapping,
    EmptyRequest,
    Id,
    OptionalId,
    Schema,
    limit_length,
    make_documented_field,
)

NonNegativeInt = Annotated[int, make_documented_field(minimum=0)]


class ItemRequest(Schema):
    item: Id


class ItemsRequest(Schema):
    items: Batch[Id]


class SetRequest(Schema):
    matrix: str
    set: Id


class SetItemsRequest(SetRequest, ItemsRequest):
    process: bool = False


class PairsRequest(Schema):
    matrix: str
    pairs: Batch[Annotated[list[Id], limit_length(2), make_documented_field("A set and an item.", minItems=2)]]
    process: bool = False


class DeleteItemRequest(ItemRequest):
    process: bool = True


class DeleteFromMatrixRequest(DeleteItemRequest):
    matrix: str


class DeletePairRequest(SetRequest, DeleteItemRequest):
    pass


class DeleteSetRequest(SetRequest):
    process: bool = True


class ItemInMatrixRequest(ItemRequest):
    matrix: str | None = None


class ScoreRequest(ItemRequest):
    matrix: str
    other: Id


class PaginatedRequest(Schema):
    offset: NonNegativeInt = 0
    limit: Annotated[NonNegativeInt | None, make_documented_field("Null means no limit.")] = None
    with_scores: bool = False
    exclusion_set: Batch[Id] = []  # noqa: RUF012


class SimilaritiesRequest(ItemRequest, PaginatedRequest):
    pass


class WeightedSets(Schema):
    values: Batch[Id]
    weight: float = 1.0


class PredictionsRequest(PaginatedRequest):
    """Give either `set` and `matrix_label`, or `item_set`."""

    set: OptionalId = None
    matrix_label: str | None = None
    item_set: Batch[Id] | None = None
    on: Batch[Id] | None = None
    boost: BoundedMapping[Batch[Id] | WeightedSets] | None = None


class PredictorResponse(BaseModel):
    """Ids, pairs of id and score, or one score; null for a write."""

    result: list[str | list[str | float]] | float | None


# Predictor method name -> schema of its request body.
REQUEST_SCHEMAS: dict[str, type[Schema]] = {
    "similarities_for": SimilaritiesRequest,
    "predictions_for": PredictionsRequest,
    "add_to_matrix": SetItemsRequest,
    "add_pairs": PairsRequest,
    "add_item": ItemsRequest,
    "process": EmptyRequest,
    "process_items": ItemsRequest,
    "delete_pair_from_matrix": DeletePairRequest,
    "delete_from_matrix": DeleteFromMatrixRequest,
    "delete_set": DeleteSetRequest,
    "delete_item": DeleteItemRequest,
    "clean": EmptyRequest,
    "ensure_similarity_limit_is_obeyed": EmptyRequest,
    "related_items": ItemInMatrixRequest,
    "score": ScoreRequest,
    "sets_for": ItemInMatrixRequest,
    "items_for": SetRequest,
    "all_items": EmptyRequest,
}
