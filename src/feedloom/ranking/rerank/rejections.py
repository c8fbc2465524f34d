"""The reasons for which the re-ranker does not select a candidate."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RejectionCodes = NDArray[np.int8]

NOT_REJECTED = 0
PAGE_LIMIT = 1
LAYOUT = 2
REPOST = 3
MAX_PER_AUTHOR = 4
MAX_PER_TAG = 5
MAX_PER_ATTRIBUTE = 6
NEAR_DUPLICATE = 7
MAX_AUTHOR_SHARE = 8


class Rejection(NamedTuple):
    rule: str  # the value of `Explanation.rule`
    detail: str  # a clause that continues "it ranks 3 of 40, "


_TEMPLATES = {
    PAGE_LIMIT: ("limit", "and the page holds {limit}"),
    LAYOUT: ("layout", "but spacing, diversity, shares, interests or pins gave its position to another"),
    REPOST: ("repost", "but the page already has the same item as a repost or as its original"),
    MAX_PER_AUTHOR: ("max_per_author", "but its author already has {max_per_author} on the page"),
    MAX_PER_TAG: ("max_per_tag", "but one of its tags is already on the page {max_per_tag} times"),
    MAX_PER_ATTRIBUTE: (
        "max_per_attribute",
        "but one of its attribute values has reached its cap in {max_per_attribute}",
    ),
    NEAR_DUPLICATE: ("near_duplicate", "but the page already has an item with nearly the same embedding or text"),
    MAX_AUTHOR_SHARE: ("max_author_share", "but its author already has {max_author_share:.0%} of the page or more"),
}


def describe_rejection(code: int, settings: Mapping[str, object]) -> Rejection:
    """Return the rule name and message of a rejection `code`. `settings` has `limit` and the `rerank` settings."""
    rule, template = _TEMPLATES[code]
    return Rejection(rule=rule, detail=template.format_map(settings))
