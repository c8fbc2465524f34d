"""A surface's re-rank settings, in the form that kernels accept."""

from typing import NamedTuple

from numba import types

from feedloom.config.schema import RerankSettings
from feedloom.kernels.types import BOOL, FLOAT, INT

NO_CAP = 1 << 30


class SelectionSettings(NamedTuple):
    max_per_author: int
    max_per_tag: int
    max_author_share: float  # 1 if it is not set
    author_spacing: int  # the minimum number of other items between two items of one author
    tag_spacing: int
    interest_share: float
    diversity: float  # 0 to 1: the weight of similarity in the selection strategy
    uses_dpp: bool
    deduplicate: bool

    @classmethod
    def from_config(cls, settings: RerankSettings) -> SelectionSettings:
        """Convert `settings`. A cap that is not set becomes `NO_CAP`."""
        return cls(
            max_per_author=settings.max_per_author or NO_CAP,
            max_per_tag=settings.max_per_tag or NO_CAP,
            max_author_share=float(settings.max_author_share or 1),
            author_spacing=settings.author_spacing,
            tag_spacing=settings.tag_spacing,
            interest_share=float(settings.interest_share),
            diversity=float(settings.diversity),
            uses_dpp=settings.diversity_method == "dpp" and settings.diversity > 0,
            deduplicate=settings.deduplicate,
        )


SELECTION_SETTINGS = types.NamedTuple([INT, INT, FLOAT, INT, INT, FLOAT, FLOAT, BOOL, BOOL], SelectionSettings)
