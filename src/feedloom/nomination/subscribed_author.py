"""The newest items of the authors that the user follows."""

from typing import ClassVar

import numpy as np

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations, pack_newest
from feedloom.components.nominator import Nominator
from feedloom.components.registry import register_built_in
from feedloom.config import Count
from feedloom.filtering.nominations import PackedNominations
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, find_followed_authors
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT


@register_built_in("subscribed_author")
class SubscribedAuthorNominator(Nominator):
    inline: ClassVar[bool] = True

    limit: Count = 300
    per_author: Count | None = None
    reason: str = "From someone you follow"

    def nominate(self, context: Context) -> Nominations:
        packed = _select_items(context.request_state, self.per_author or self.limit, self.limit)
        return Nominations.from_packed(packed, context.request_state)

    @property
    def in_time_order(self) -> bool:
        return self.per_author is None or self.per_author >= self.limit


@compile_kernel(REQUEST_STATE, INT, INT, checked=False)
def _select_items(request_state: RequestState, per_author_limit: int, limit: int) -> PackedNominations:
    authors = find_followed_authors(request_state)
    return pack_newest(request_state, authors, np.empty(0), per_author_limit, limit, -np.inf, 0.0)
