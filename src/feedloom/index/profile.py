"""Statistics that a build computes from the events. The defaults of nominators and the ranker scale with them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DatasetProfile:
    """The defaults apply until a build has enough events. The field names are stored, and kernels use their order."""

    half_life: float = 43200.0  # seconds: the decay at which past events best predict the next one
    typical_age: float = 86400.0  # seconds: the median age of an item at a user's first event on it
    novelty: float = 0.5  # 0 to 1: how strongly users prefer the newest items
    loyalty: float = 1.0  # log-odds by which users prefer authors that they have engaged with before
    locality: float = 0.5  # 0 to 1: how much nearer a user's next item is to their last than a random one would be
    typical_km: float = 2.0  # the median distance between a user's consecutive items
    evidence: float = 0.25  # 1 once there are enough events for their counts to be more than noise

    @property
    def long_half_life(self) -> float:
        """A half-life near the lifetime of an item, for geohash cells and tags, which have few events."""
        return max(self.typical_age, self.half_life)
