"""Stateless assignment of users to the variants of an A/B test.

A user hashes to a point in [0, 1). Each variant after the first has a fixed centre in that range, and owns the points
nearest to it that no earlier treatment owns. The first variant owns the rest. So a variant that is appended takes
users only from the first, and so does a variant whose traffic rises, until it reaches another treatment's interval.
"""

import math
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import count

_BISECTION_STEPS = 60


class TrafficSplit:
    """`traffic` maps variant names to relative traffic, in the order of the configuration."""

    def __init__(self, traffic: Mapping[str, float]) -> None:
        names, total = list(traffic), math.fsum(traffic.values())
        self._default_index = next((index for index, name in enumerate(names) if traffic[name]), None)
        self._intervals: list[tuple[float, float, int]] = []  # (start, stop, variant index); the first match wins
        if len(names) < 2 or not total:
            return
        assigned_fraction = 0.0
        for index, centre in zip(range(1, len(names)), _generate_centres(names[1] > names[0]), strict=False):
            if fraction := traffic[names[index]] / total:
                assigned_fraction += fraction
                radius = self._find_radius(centre, assigned_fraction)
                self._intervals.append((centre - radius, centre + radius, index))

    def assign_variant(self, surface: str, user: str) -> int | None:
        """Return the index of the user's variant, or None if no variant has traffic."""
        point = int.from_bytes(blake2b(f"{surface}:{user}".encode(), digest_size=6).digest()) / 2**48
        for start, stop, index in self._intervals:
            if start <= point < stop:
                return index
        return self._default_index

    def _find_radius(self, centre: float, assigned_fraction: float) -> float:
        """Return the radius around `centre` at which all intervals together cover `assigned_fraction` of [0, 1)."""
        low, high = 0.0, 1.0
        for _ in range(_BISECTION_STEPS):
            radius = (low + high) / 2
            covered = position = 0.0
            for start, stop, _ in sorted([*self._intervals, (centre - radius, centre + radius, 0)]):
                covered += max(min(stop, 1.0) - max(start, position), 0.0)
                position = max(position, stop)
            low, high = (radius, high) if covered < assigned_fraction else (low, radius)
        return high


def _generate_centres(second_sorts_last: bool) -> Iterator[float]:
    """Yield both ends of the range, then 1/2, 1/4, 3/4, 1/8 and so on.

    Two variants divide the range in the order of their names, which determines the end that comes first.
    """
    yield from (1.0, 0.0) if second_sorts_last else (0.0, 1.0)
    for exponent in count(1):
        yield from (numerator / 2**exponent for numerator in range(1, 2**exponent, 2))
