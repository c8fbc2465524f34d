"""The profile recovers the loyalty and locality with which a log was generated."""

import math
import random

import pytest

from feedloom import Engine, Event, Item
from tests.helpers import DAY, NOW

USER_COUNT = 400
KM_PER_DEGREE = 111.195


def build_profile(items, histories):
    """`histories` has each user's item ids in order. Users act in turn, so all histories span the same period."""
    with Engine("memory://", clock=lambda: NOW) as engine:
        engine.add_items(items)
        engine.record(
            Event(f"u{user}", item, "like", NOW - DAY + 1000 * step + user)
            for user, history in enumerate(histories)
            for step, item in enumerate(history)
        )
        engine.build()
        engine.warm()
        return engine.service.runtime.replica.view.profile


@pytest.mark.parametrize("repeat_fraction", [0.1, 0.25, 0.5])
def test_loyalty_is_the_log_odds_ratio_of_a_known_author(repeat_fraction):
    """Each user has one event on 1 of 10 authors, and then a second, which is measured. Chance is 0.1."""
    rng = random.Random(0)
    items = [Item(f"{author}-{n}", f"a{author}", NOW - 2 * DAY) for author in range(10) for n in range(2)]
    histories = []
    for user in range(5 * USER_COUNT // 2):
        first_author = rng.randrange(10)
        is_repeat = user % 20 < 20 * repeat_fraction
        second_author = first_author if is_repeat else (first_author + rng.randrange(1, 10)) % 10
        histories.append([f"{first_author}-0", f"{second_author}-1"])
    expected = math.log(repeat_fraction / (1 - repeat_fraction) * 9)
    assert build_profile(items, histories).loyalty == pytest.approx(expected, abs=0.3)  # 3 standard errors


@pytest.mark.parametrize("local_fraction", [0.0, 0.75, 1.0])
def test_locality_is_the_fraction_of_local_moves(local_fraction):
    """Items are 1 km apart on the equator. A local move goes to an adjacent item, and any other to a random one."""
    rng = random.Random(0)
    item_count = 500
    items = [Item(f"p{n}", None, NOW - 2 * DAY, 0.0, n / KM_PER_DEGREE) for n in range(item_count)]
    histories = []
    for user in range(USER_COUNT):
        path = [rng.randrange(item_count - 6)]
        for _ in range(5):
            path.append(path[-1] + 1 if user % 4 < 4 * local_fraction else rng.randrange(item_count))
        histories.append([f"p{n}" for n in path])
    profile = build_profile(items, histories)
    assert profile.locality == pytest.approx(local_fraction, abs=0.06)
    if local_fraction:
        assert profile.typical_km == pytest.approx(1, rel=0.01)
    else:  # the median distance between two uniform points on a line
        assert profile.typical_km == pytest.approx(item_count * (1 - math.sqrt(0.5)), rel=0.1)
