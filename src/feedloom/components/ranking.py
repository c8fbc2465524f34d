"""The components that act on merged candidates. Each returns one value for each candidate, in their order."""

from typing import Any, ClassVar, Literal

from numpy.typing import ArrayLike

from feedloom.components.base import Component
from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.kernels.types import Scores


class Filter(Component):
    """Drops candidates. A filter that fails drops them all, unless `on_failure` is "keep"."""

    role: ClassVar[str] = "filter"
    on_failure: Literal["drop", "keep"] = "drop"

    def describe_failure(self) -> str:
        if self.on_failure == "keep":
            return 'on_failure is "keep", so its candidates are served unfiltered'
        return 'on_failure is "drop", so all its candidates are dropped and the page is empty or short'

    def keep(self, context: Context, candidates: Candidates) -> ArrayLike:
        """Return a boolean for each candidate: true to keep it."""
        raise NotImplementedError


class Ranker(Component):
    """Scores candidates. If it fails, the merged scores are used."""

    role: ClassVar[str] = "ranker"
    can_drop_candidates: ClassVar[bool] = True
    """False if `score` never returns -inf, which allows a simpler cursor. It is not inherited."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "can_drop_candidates" not in vars(cls):
            cls.can_drop_candidates = True

    def describe_failure(self) -> str:
        return "the page is ordered by the merged scores"

    def score(self, context: Context, candidates: Candidates) -> ArrayLike:
        """Return a score for each candidate. Higher is better, and -inf drops the candidate."""
        raise NotImplementedError


class Rule(Component):
    """Changes the ranker's scores before the page is selected. A rule that fails is skipped.

    When a short page takes another pass, the first `candidates.placed_count` candidates are the items already on it.
    They have the highest scores, and changes to those are ignored.
    """

    role: ClassVar[str] = "rule"

    def adjust(self, context: Context, candidates: Candidates, scores: Scores) -> ArrayLike:
        """Return the new score of each candidate; -inf drops the candidate."""
        raise NotImplementedError


class Feature(Component):
    """An additional feature for the learned ranker. It runs inside the request and must not block."""

    role: ClassVar[str] = "feature"
    inline: ClassVar[bool] = True

    def values(self, context: Context, candidates: Candidates) -> ArrayLike:
        """Return one value for each candidate, or one for all. NaN means unknown."""
        raise NotImplementedError
