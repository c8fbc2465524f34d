"""The routes that suspend and merge users and suggest authors, and their schemas."""

from typing import Annotated

from fastapi import APIRouter

from feedloom.config.schema import MAX_PAGE_SIZE
from feedloom.engine import AuthorSuggestion
from feedloom.server.errors import ERROR_RESPONSES
from feedloom.server.schemas import Id, OkResponse, Schema, UserRequest, make_documented_field
from feedloom.server.state import StateDependency

router = APIRouter(prefix="/v1", responses=ERROR_RESPONSES, tags=["engine"])


class MergeRequest(Schema):
    source: Id
    target: Id


class SuggestionRequest(Schema):
    user: Id | None = None
    limit: Annotated[int, make_documented_field(minimum=0, maximum=MAX_PAGE_SIZE)] = 10


@router.post("/users/suspend")
async def suspend_user(body: UserRequest, state: StateDependency) -> OkResponse:
    """Hide the user's items from everyone, and stop counting their events."""
    await state.engine.suspend_user(body.user)
    return OkResponse()


@router.post("/users/reinstate")
async def reinstate_user(body: UserRequest, state: StateDependency) -> OkResponse:
    """Reverse a suspension."""
    await state.engine.reinstate_user(body.user)
    return OkResponse()


@router.post("/users/merge")
async def merge_users(body: MergeRequest, state: StateDependency) -> OkResponse:
    """Move the events, relationships, preferences and exposure of `source` to `target`. It is safe to retry."""
    await state.engine.merge_users(body.source, body.target)
    return OkResponse()


@router.post("/authors/suggest")
async def suggest_authors(body: SuggestionRequest, state: StateDependency) -> dict[str, list[AuthorSuggestion]]:
    """Return, under `authors`, the authors that the user may want to follow, best first."""
    return {"authors": await state.engine.suggest_authors(body.user, body.limit)}
