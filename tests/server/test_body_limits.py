"""Every list and mapping in a request body has a maximum length, and validation stops at the first errors."""

import json

import pytest
from pydantic import TypeAdapter, ValidationError

from feedloom.server import predictor_schemas, schemas

LONG_LENGTH = 20_000
FLOATS = [0.5] * LONG_LENGTH
UNKNOWN_FIELDS = {f"key{index}": None for index in range(LONG_LENGTH)}


def find_unbounded_collections(schema, components, path):
    """Yield the path of each array or free-form object in a JSON schema that has no maximum length."""
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    if schema.get("type") == "array" and "maxItems" not in schema:
        yield path
    is_mapping = schema.get("type") == "object" and schema.get("additionalProperties") is not False
    if is_mapping and "maxProperties" not in schema:
        yield path
    children = [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]
    for name, child in [*(("*", child) for child in children), *schema.get("properties", {}).items()]:
        if isinstance(child, dict):
            yield from find_unbounded_collections(child, components, f"{path}.{name}")


def test_every_collection_in_every_body_has_a_maximum_length(api):
    document = api.get("/openapi.json").json()
    bodies = {
        path: operations["post"]["requestBody"]["content"]["application/json"]["schema"]
        for path, operations in document["paths"].items()
        if "post" in operations
    }
    components = document["components"]["schemas"]
    assert len(bodies) > 40
    assert [found for path in bodies for found in find_unbounded_collections(bodies[path], components, path)] == []


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        (schemas.FeedRequest, {"where": {"a": FLOATS}}),
        (schemas.FeedRequest, {"where": {"a": {"all": FLOATS}}}),
        (schemas.FeedRequest, {"where": {"a": UNKNOWN_FIELDS}}),
        (schemas.FeedRequest, dict.fromkeys(["where", "weights", "pins"], UNKNOWN_FIELDS)),
        (schemas.FeedRequest, dict.fromkeys(["items", "exclude", "tags", "interests", "boosts"], FLOATS)),
        (schemas.FeedRequest, {"location": ["north"] * LONG_LENGTH}),
        (schemas.FeedRequest, {"boosts": [UNKNOWN_FIELDS]}),
        (schemas.FeedRequest, UNKNOWN_FIELDS),
        (schemas.EmptyRequest, UNKNOWN_FIELDS),
        (schemas.RankRequest, {"ids": UNKNOWN_FIELDS}),
        (schemas.Batch[schemas.Item], [{"id": "p", "attributes": UNKNOWN_FIELDS, "tags": FLOATS}] * 3),
        (schemas.Batch[schemas.Event], [UNKNOWN_FIELDS]),
        (schemas.Baskets, UNKNOWN_FIELDS),
        (predictor_schemas.PredictionsRequest, {"boost": UNKNOWN_FIELDS}),
        (predictor_schemas.PredictionsRequest, {"boost": {"users": UNKNOWN_FIELDS}}),
        (predictor_schemas.PairsRequest, {"matrix": "users", "pairs": [FLOATS] * 3}),
    ],
)
def test_error_count_does_not_grow_with_the_body(schema, body):
    with pytest.raises(ValidationError) as raised:
        TypeAdapter(schema).validate_python(body)
    assert raised.value.error_count() <= 20


def test_error_names_the_collection_and_its_limit(api):
    for path, body, expected in [
        ("feed", {"where": {"size": [1] * 257}}, "where.size has more than 256 entries, the limit"),
        ("feed", {"pins": dict.fromkeys(UNKNOWN_FIELDS, 1)}, "pins has more than 1,000 entries, the limit"),
        ("rank", {"ids": dict.fromkeys(UNKNOWN_FIELDS, 1)}, "ids has more than 1,000 entries, the limit"),
        ("items", [{"id": "p", "tags": ["tag"] * 257}], "[0].tags has more than 256 entries, the limit"),
        ("feed", {"user": "bob", **UNKNOWN_FIELDS}, "key0 is not a field of this call"),
    ]:
        response = api.post(f"/v1/{path}", json=body)
        assert (response.status_code, response.json()["error"]["message"]) == (422, expected)


def test_collections_at_their_limit_are_accepted(api):
    api.post_ok("items", [{"id": "p", "attributes": {"size": list(range(256))}}])
    assert api.get_feed_ids(None, where={"size": list(range(256))}, exclude=list(range(100_000))) == ["p"]


def test_collection_in_scalar_field_is_rejected(api):
    nested = json.loads("[" * 400 + "]" * 400)
    for path, body, field in [
        ("feed", {"user": nested}, "user"),
        ("items/update", {"id": "p", "created": nested}, "created"),
        ("predictors/shop/sets_for", {"item": nested}, "item"),
    ]:
        response = api.post(f"/v1/{path}", json=body)
        assert (response.status_code, response.json()["error"]["field"]) == (422, field)


def test_where_is_rejected_at_the_value_that_exceeds_its_total_limit(api):
    where = {f"attribute{index}": list(range(256)) for index in range(4)} | {"not_reached": ""}
    response = api.post("/v1/feed", json={"where": where})
    assert response.json()["error"]["message"] == "where has more than 1,000 values, the limit"
