"""The engine's routes.

Each is a POST with its arguments in the body, because an id may contain any character. A route's name is its published
OpenAPI operation id, and equals the name of the `AsyncEngine` method that it calls.
"""

from dataclasses import asdict
from typing import Annotated, Any, cast

from fastapi import APIRouter, Body, Response

from feedloom.engine.item_attributes import AttributeUpdates
from feedloom.errors import InputError
from feedloom.records import Event, Item
from feedloom.server import schemas
from feedloom.server.errors import ERROR_RESPONSES
from feedloom.server.responses import convert_page, make_json_response, make_page_response
from feedloom.server.schemas import Batch, OkResponse
from feedloom.server.state import StateDependency

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES, tags=["engine"])
_OK_RESPONSE = OkResponse()


@router.post("/feed", name="feed", response_model=schemas.PageResponse)
async def get_feed(body: schemas.FeedRequest, state: StateDependency) -> Response:
    """Return the user's next page."""
    return make_page_response(await state.engine.feed(**body.to_arguments()))


@router.post("/feeds", name="feed_many", response_model=schemas.FeedManyResponse)
async def get_feeds(body: schemas.FeedManyRequest, state: StateDependency) -> Response:
    """Return, under `pages`, the next page of each user, in order. Send a `request_id`, so that a retry loses none."""
    if (entry_count := len(body.users) * body.limit) > schemas.MAX_FEED_ENTRIES:
        raise InputError(f"users times limit is {entry_count:,}; the maximum is {schemas.MAX_FEED_ENTRIES:,}")
    pairs = state.engine.feed_many(**body.to_arguments())
    return make_json_response({"pages": [{"user": page.user, "page": convert_page(page)} async for _, page in pairs]})


@router.post("/events", name="record", response_model=OkResponse)
async def record_events(events: Annotated[Batch[schemas.Event], Body()], state: StateDependency) -> Response:
    """Store events. Events that have a `time` are deduplicated, so a retry is idempotent."""
    await state.engine.record([Event(**vars(event)) for event in events])
    return make_json_response(_OK_RESPONSE)


@router.post("/events/undo", name="undo")
async def undo_events(events: Annotated[Batch[schemas.Event], Body()], state: StateDependency) -> OkResponse:
    """Delete events permanently. An event without a `time` deletes every matching event so far."""
    await state.engine.undo([Event(**vars(event)) for event in events])
    return _OK_RESPONSE


@router.post("/rank", name="rank", response_model=schemas.PageResponse)
async def rank_items(body: schemas.RankRequest, state: StateDependency) -> Response:
    """Rank the caller's items with the surface's ranker."""
    return make_page_response(await state.engine.rank(**body.to_arguments()))


@router.post("/why", name="why")
async def explain_item(body: schemas.WhyRequest, state: StateDependency) -> schemas.ExplanationResponse:
    """Return whether the item would be on the user's next page and, if not, the stage and rule that reject it."""
    explanation = await state.engine.why(**body.to_arguments())
    return schemas.ExplanationResponse(**asdict(explanation), explanation=str(explanation))


@router.post("/seen", name="seen")
async def check_seen(body: schemas.UserItemsRequest, state: StateDependency) -> dict[str, list[bool]]:
    """Return, under `seen`, whether the user's exposure filter contains each item."""
    return {"seen": await state.engine.seen(body.user, body.ids, exposure_scope=body.exposure_scope)}


@router.post("/items", response_model=OkResponse)
async def add_items(items: Annotated[Batch[schemas.Item], Body()], state: StateDependency) -> Response:
    """Add items, or replace their fields."""
    await state.engine.add_items([Item(**vars(item)) for item in items])
    return make_json_response(_OK_RESPONSE)


@router.post("/items/update")
async def update_item(body: schemas.Item, state: StateDependency) -> OkResponse:
    """Update the specified fields of an item. Null clears a field."""
    await state.engine.update_item(**body.to_arguments())
    return _OK_RESPONSE


@router.post("/items/attributes")
async def update_attributes(updates: Annotated[schemas.AttributeUpdates, Body()], state: StateDependency) -> OkResponse:
    """Merge attributes into items, by item id. Null deletes an attribute."""
    await state.engine.update_attributes(cast(AttributeUpdates, updates))
    return _OK_RESPONSE


@router.post("/items/get", response_model=dict[str, list[schemas.Item | None]])
async def get_items(body: schemas.ItemIdsRequest, state: StateDependency) -> Response:
    """Return, under `items`, each item as it was added, or null if it is unknown."""
    return make_json_response({"items": await state.engine.get_items(body.ids)})


@router.post("/items/remove")
async def remove_items(body: schemas.ItemIdsRequest, state: StateDependency) -> OkResponse:
    """Exclude items from every feed until they are restored."""
    await state.engine.remove_items(body.ids)
    return _OK_RESPONSE


@router.post("/items/restore")
async def restore_items(body: schemas.ItemIdsRequest, state: StateDependency) -> OkResponse:
    """Make removed items eligible again."""
    await state.engine.restore_items(body.ids)
    return _OK_RESPONSE


@router.post("/items/embed")
async def embed_items(state: StateDependency, body: schemas.EmptyRequest | None = None) -> dict[str, int]:
    """Embed the items that have no embedding from the configured model. Returns their number under `embedded`."""
    return {"embedded": await state.engine.embed_items()}


@router.post("/items/clear-embeddings")
async def clear_embeddings(state: StateDependency, body: schemas.EmptyRequest | None = None) -> OkResponse:
    """Delete every item's embedding, so that the namespace accepts another dimension or model."""
    await state.engine.clear_embeddings()
    return _OK_RESPONSE


@router.post("/baskets")
async def add_baskets(baskets: Annotated[schemas.Baskets, Body()], state: StateDependency) -> OkResponse:
    """Store each basket's items by basket id. An existing basket is replaced, and an empty list deletes it."""
    await state.engine.add_baskets(baskets)
    return _OK_RESPONSE


@router.post("/follow", name="follow")
async def follow_authors(body: schemas.RelationshipRequest, state: StateDependency) -> OkResponse:
    await state.engine.follow(body.user, *body.authors)
    return _OK_RESPONSE


@router.post("/unfollow", name="unfollow")
async def unfollow_authors(body: schemas.RelationshipRequest, state: StateDependency) -> OkResponse:
    await state.engine.unfollow(body.user, *body.authors)
    return _OK_RESPONSE


@router.post("/follows")
async def follow_many(pairs: Annotated[Batch[schemas.Follow], Body()], state: StateDependency) -> OkResponse:
    """Add follows for several users in one batch."""
    await state.engine.follow_many([(follow.user, follow.author) for follow in pairs])
    return _OK_RESPONSE


@router.post("/block", name="block")
async def block_authors(body: schemas.RelationshipRequest, state: StateDependency) -> OkResponse:
    """Hide the authors' items from the user, and the user's items from the authors."""
    await state.engine.block(body.user, *body.authors)
    return _OK_RESPONSE


@router.post("/unblock", name="unblock")
async def unblock_authors(body: schemas.RelationshipRequest, state: StateDependency) -> OkResponse:
    await state.engine.unblock(body.user, *body.authors)
    return _OK_RESPONSE


@router.post("/mute", name="mute")
async def add_mutes(body: schemas.MuteRequest, state: StateDependency) -> OkResponse:
    """Hide from the user the items with these authors, tags or words, and the reposts by `reposts_by`."""
    await state.engine.mute(**body.to_arguments())
    return _OK_RESPONSE


@router.post("/unmute", name="unmute")
async def remove_mutes(body: schemas.MuteRequest, state: StateDependency) -> OkResponse:
    await state.engine.unmute(**body.to_arguments())
    return _OK_RESPONSE


@router.post("/users/attributes")
async def set_user_attributes(body: schemas.UserAttributesRequest, state: StateDependency) -> OkResponse:
    """Replace the user's attributes."""
    await state.engine.set_user_attributes(body.user, body.attributes)
    return _OK_RESPONSE


@router.post("/users/interests")
async def set_interests(body: schemas.InterestsRequest, state: StateDependency) -> OkResponse:
    """Replace the user's declared interest tags."""
    await state.engine.set_interests(body.user, body.tags)
    return _OK_RESPONSE


@router.post("/users/audience")
async def set_audience(body: schemas.AudienceRequest, state: StateDependency) -> OkResponse:
    """Set which users may be shown the author's items."""
    await state.engine.set_audience(body.author, body.audience)
    return _OK_RESPONSE


@router.post("/users/known")
async def is_known(body: schemas.UserRequest, state: StateDependency) -> dict[str, bool]:
    """Return, under `known`, whether the user has events, follows or interests."""
    return {"known": await state.engine.is_known(body.user)}


@router.post("/users/reset-exposure")
async def reset_exposure(body: schemas.ExposureRequest, state: StateDependency) -> OkResponse:
    """Clear the user's exposure filter, so that seen items are eligible again."""
    await state.engine.reset_exposure(body.user, exposure_scope=body.exposure_scope)
    return _OK_RESPONSE


@router.post("/users/export", response_model=dict[str, Any])
async def export_user(body: schemas.UserRequest, state: StateDependency) -> Response:
    """Return the data stored about a user."""
    return make_json_response(await state.engine.export_user(body.user))


@router.post("/users/forget")
async def forget_user(body: schemas.UserRequest, state: StateDependency) -> OkResponse:
    """Erase a user's state, items, follows and blocks."""
    await state.engine.forget_user(body.user)
    return _OK_RESPONSE


@router.post("/build", name="build")
async def run_build(state: StateDependency, body: schemas.BuildRequest | None = None) -> dict[str, bool]:
    """Rebuild the derived indexes. Responds when the build finishes; `built` is whether it ran."""
    return {"built": await state.engine.build(wait=body is None or body.wait)}


@router.post("/reload", name="reload")
async def reload_config(state: StateDependency, body: schemas.EmptyRequest | None = None) -> OkResponse:
    """Reload the server's configuration file in this worker. Other workers reload when they detect the change."""
    await state.reload_config()
    return _OK_RESPONSE
