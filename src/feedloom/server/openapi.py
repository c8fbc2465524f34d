"""Generates the OpenAPI document with the published schema names, which generated clients depend on."""

from typing import Any

from fastapi import FastAPI

_REFERENCE_PREFIX = "#/components/schemas/"
# Python class name -> published name. A class that is not listed is published under its own name.
_PUBLISHED_SCHEMA_NAMES = {
    "AudienceRequest": "Audience",
    "BuildRequest": "Build",
    "DeleteFromMatrixRequest": "DeletedFromMatrix",
    "DeleteItemRequest": "DeletedItem",
    "DeletePairRequest": "DeletedPair",
    "DeleteSetRequest": "DeletedSet",
    "EmptyRequest": "NoArguments",
    "ErrorDetail": "Fault",
    "ErrorResponse": "FaultReply",
    "ExplanationResponse": "Explanation",
    "InterestsRequest": "Interests",
    "ItemIdsRequest": "ItemIds",
    "ItemInMatrixRequest": "ItemInMatrix",
    "ItemsRequest": "ManyItems",
    "OkResponse": "Done",
    "PageResponse": "Page",
    "PairsRequest": "Pairs",
    "PredictionsRequest": "Predictions",
    "PredictorResponse": "Result",
    "RelationshipRequest": "Ties",
    "ScoreRequest": "Pair",
    "SetItemsRequest": "SetItems",
    "SetRequest": "OneSet",
    "SimilaritiesRequest": "Similarities",
    "UserItemsRequest": "UserItems",
    "UserRequest": "User",
}


class Application(FastAPI):
    """A FastAPI application whose OpenAPI document uses the published schema names."""

    def openapi(self) -> dict[str, Any]:
        document: dict[str, Any] = _rename_references(super().openapi())
        schemas = {}
        for class_name, schema in document["components"]["schemas"].items():
            name = _PUBLISHED_SCHEMA_NAMES.get(class_name, class_name)
            schemas[name] = schema | {"title": name}
        document["components"]["schemas"] = dict(sorted(schemas.items()))
        return document


def _rename_references(node: Any) -> Any:
    """Return a deep copy of the JSON value `node` in which each schema reference uses the published name."""
    if isinstance(node, dict):
        return {key: _rename_references(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_rename_references(value) for value in node]
    if isinstance(node, str) and node.startswith(_REFERENCE_PREFIX):
        class_name = node.removeprefix(_REFERENCE_PREFIX)
        return _REFERENCE_PREFIX + _PUBLISHED_SCHEMA_NAMES.get(class_name, class_name)
    return node
