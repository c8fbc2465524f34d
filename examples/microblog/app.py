"""A microblog on feedloom: posting, following, liking and infinite scrolling.

    uvicorn examples.microblog.app:create_app --factory

Data is kept in memory unless $FEEDLOOM_REDIS is a Redis URL. There is no authentication: `get_optional_user` trusts
the X-User header, where a real application would validate a session.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote
from uuid import UUID, uuid4, uuid5

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel, Field

from feedloom import AsyncEngine, Event, InputError, Item, StorageError

APP_DIRECTORY = Path(__file__).parent
PAGE_SIZE = 10
router = APIRouter()


async def get_engine(request: Request) -> AsyncEngine:
    engine: AsyncEngine = request.app.state.engine
    return engine


async def get_optional_user(x_user: Annotated[str | None, Header()] = None) -> str | None:
    return unquote(x_user) if x_user else None


async def require_user(user: Annotated[str | None, Depends(get_optional_user)]) -> str:
    if user is None:
        raise HTTPException(401, "Sign in first.")
    return user


EngineDependency = Annotated[AsyncEngine, Depends(get_engine)]
OptionalUser = Annotated[str | None, Depends(get_optional_user)]
User = Annotated[str, Depends(require_user)]


class NewPost(BaseModel):
    text: str = Field(min_length=1, max_length=280)
    idempotency_key: UUID = Field(default_factory=uuid4)


class Post(BaseModel):
    id: str
    author: str | None
    text: str | None
    reason: str = "Your post"


async def get_post_author(post_id: str, engine: EngineDependency) -> str | None:
    """Return the post's author, or respond 404. `rank` omits unknown and removed items; `get_items` does not."""
    page = await engine.rank(None, [post_id])
    if not page.entries:
        raise HTTPException(404, f"Post {post_id} does not exist or was deleted.")
    return page.entries[0].author


@router.get("/")
async def get_index_page() -> FileResponse:
    return FileResponse(APP_DIRECTORY / "index.html")


@router.get("/me")
async def get_user_state(user: User, engine: EngineDependency) -> dict[str, list[str]]:
    """Return the posts that `user` likes and the authors they follow. A larger application would query its database."""
    data = await engine.export_user(user)
    return {"likes": [event["item"] for event in data["events"] if event["type"] == "like"], "follows": data["follows"]}


@router.post("/posts", status_code=201)
async def create_post(body: NewPost, user: User, engine: EngineDependency) -> Post:
    """Store the text as an item's title. The id derives from `idempotency_key`, so a repeated request adds no post."""
    post_id = uuid5(body.idempotency_key, user).hex
    hashtags = [word[1:].lower() for word in body.text.split() if word.startswith("#") and len(word) > 1]
    await engine.add_items([Item(id=post_id, author=user, title=body.text, tags=hashtags)])
    return Post(id=post_id, author=user, text=body.text)


@router.delete("/posts/{post_id}", status_code=204)
async def delete_post(
    post_id: str, user: User, author: Annotated[str, Depends(get_post_author)], engine: EngineDependency
) -> None:
    if author != user:
        raise HTTPException(403, "Only its author may delete a post.")
    await engine.remove_items([post_id])


@router.put("/posts/{post_id}/like", status_code=204, dependencies=[Depends(get_post_author)])
async def like_post(post_id: str, user: User, engine: EngineDependency) -> None:
    await engine.record([Event(user=user, item=post_id, type="like")])


@router.delete("/posts/{post_id}/like", status_code=204, dependencies=[Depends(get_post_author)])
async def unlike_post(post_id: str, user: User, engine: EngineDependency) -> None:
    await engine.undo([Event(user=user, item=post_id, type="like")])


@router.put("/following/{author:path}", status_code=204)
async def follow_author(author: str, user: User, engine: EngineDependency) -> None:
    await engine.follow(user, author)


@router.delete("/following/{author:path}", status_code=204)
async def unfollow_author(author: str, user: User, engine: EngineDependency) -> None:
    await engine.unfollow(user, author)


@router.post("/feed/{surface}")
async def get_feed_page(
    surface: Literal["home", "following"],
    user: OptionalUser,
    engine: EngineDependency,
    cursor: str | None = None,
    request_id: str | None = None,
) -> dict[str, Any]:
    """Return the next page of posts. It is a POST because serving a page records exposure.

    The client sends the previous page's `cursor`, which is null on a surface that paginates by its exposure filter.
    It reuses `request_id` on a retry, so that a lost response skips no posts.
    """
    page = await engine.feed(user, surface, limit=PAGE_SIZE, cursor=cursor, request_id=request_id)
    posts = [Post(id=entry.id, author=entry.author, text=entry.title, reason=entry.reason) for entry in page.entries]
    return {"posts": posts, "cursor": page.cursor, "has_more": bool(page.entries)}


async def build_periodically(engine: AsyncEngine, interval_seconds: float) -> None:
    """Rebuild item and author similarity periodically. Posts, follows and likes take effect without a build."""
    while True:
        try:
            await engine.build(wait=False)  # returns at once if another worker is building
        except StorageError:
            logging.exception("the build failed")
        await asyncio.sleep(interval_seconds)


def create_app(redis_url: str | None = None, build_interval_seconds: float = 60) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        url = redis_url or os.environ.get("FEEDLOOM_REDIS", "memory://")
        async with AsyncEngine(url, config=APP_DIRECTORY / "feed.toml", namespace="microblog") as app.state.engine:
            build_task = asyncio.create_task(build_periodically(app.state.engine, build_interval_seconds))
            yield
            build_task.cancel()
            await asyncio.wait([build_task])

    app = FastAPI(title="Microblog", lifespan=lifespan)
    app.include_router(router)
    app.add_exception_handler(InputError, lambda _, error: JSONResponse({"detail": str(error)}, 422))
    app.add_exception_handler(StorageError, lambda *_: JSONResponse({"detail": "Try again shortly."}, 503))
    return app
