"""Session kNN: the items of the users who recently engaged with the same items, from live events."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from feedloom.builder.artifact import Artifact
from feedloom.builder.artifact_names import name_by_settings
from feedloom.builder.session_artifact import DEFAULT_MAX_INTERACTIONS, InteractionCount, SessionArtifact
from feedloom.components.context import Context
from feedloom.components.nominations import NO_NOMINATIONS, Nominations, pack_top_k
from feedloom.components.nominator import Fanout, Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count, Duration
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.session_search import score_session_items
from feedloom.index.sessions import SESSION_ARRAYS
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT, FLOAT64_ARRAY, INT, INT32_ARRAY, Rows, Scores
from feedloom.nomination.seeds import PositionDecay, select_seeds
from feedloom.storage.keys import to_key


@register_built_in("session_knn")
class SessionKnnNominator(Nominator):
    """A user's similarity is the weight of the seeds that they share. Each similar user supports a few of their items.

    A page must not reveal one user's event, so an item needs `min_users` distinct supporters, and `reason` names none.
    """

    inline: ClassVar[bool] = True

    mode: Literal["around", "latest"] = "around"
    limit: Count = 50
    seeds: Fanout = 10
    position_decay: PositionDecay = 0.5
    half_life: Duration | None = None
    depth: Fanout = 100
    neighbours: Fanout = 100
    min_users: Annotated[int, Field(ge=2, le=1000)] = 3
    types: list[str] | None = None
    max_interactions: InteractionCount = DEFAULT_MAX_INTERACTIONS
    reason: str = "Popular with people like you"

    def list_artifacts(self) -> list[Artifact]:
        types = None if self.types is None else sorted(set(self.types))
        return [name_by_settings(SessionArtifact(types=types, max_interactions=self.max_interactions))]

    def nominate(self, context: Context) -> Nominations:
        half_life = self.half_life or context.profile.long_half_life
        seeds, weights = select_seeds(context, self.seeds, half_life, self.position_decay)
        index = context.get_artifact(self._artifact_name)
        if index is None or not len(seeds):
            return NO_NOMINATIONS
        packed = _select_items(
            context.request_state,
            index.arrays,
            seeds,
            weights,
            to_key(context.user_document.user_digest),
            self.depth,
            self.neighbours,
            self.min_users,
            half_life if self.mode == "latest" else 0.0,
            self.limit,
        )
        return Nominations.from_packed(packed, context.request_state)

    @cached_property
    def _artifact_name(self) -> str:
        return self.list_artifacts()[0].name


@compile_kernel(REQUEST_STATE, SESSION_ARRAYS, INT32_ARRAY, FLOAT64_ARRAY, *[INT] * 4, FLOAT, INT, checked=False)
def _select_items(
    request_state: RequestState,
    arrays: Any,
    seeds: Rows,
    weights: Scores,
    user_key: int,
    depth: int,
    max_users: int,
    min_users: int,
    half_life: float,
    limit: int,
) -> PackedNominations:
    """Return the best `limit` eligible items among the results of `score_session_items`."""
    items = request_state.eligibility.items
    now = request_state.eligibility.bounds.now
    rows, scores = score_session_items(
        arrays, items, seeds, weights, user_key, now, depth, max_users, min_users, half_life
    )
    return pack_top_k(request_state, rows, scores, 0.0, limit, 0.0)
