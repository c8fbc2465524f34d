from collections import Counter
from hashlib import blake2b
from itertools import permutations

import pytest

from feedloom.engine.compiled_config import compile_config

USERS = [f"user{index}" for index in range(3000)]


def assign_variants(**traffic):
    variants = {name: {"traffic": value} for name, value in traffic.items()}
    compiled_config = compile_config({"surfaces": {"home": {"extends": "home", "variants": variants}}})
    return [compiled_config.get_surface("home", user).variant for user in USERS]


def find_moves(before, after):
    pairs = zip(assign_variants(**before), assign_variants(**after), strict=True)
    return {(old, new) for old, new in pairs if old != new}


@pytest.mark.parametrize("names", list(permutations(["boost", "control", "fresher"], 2)))
@pytest.mark.parametrize("values", [(90, 10), (1, 1), (0.3, 7), (5, 0), (0, 5)])
def test_two_variants_divide_the_hash_range_in_name_order_as_in_0_2_1(names, values):
    traffic = dict(zip(names, values, strict=True))
    lower, upper = sorted(traffic)
    points = [int.from_bytes(blake2b(f"home:{user}".encode(), digest_size=6).digest()) / 2**48 for user in USERS]
    assert assign_variants(**traffic) == [lower if point * sum(values) < traffic[lower] else upper for point in points]


@pytest.mark.parametrize("names", list(permutations(["aaa", "boost", "fresher", "ranker"], 2)))
def test_appended_variant_draws_only_from_the_first(names):
    traffic = {"control": 90, names[0]: 10}
    for name, value in [(names[1], 10), ("zeta", 35), ("alpha", 25), ("delta", 20)]:
        extended = traffic | {"control": traffic["control"] - value, name: value}
        assert find_moves(traffic, extended) == {("control", name)}
        traffic = extended


@pytest.mark.parametrize(
    ("traffic", "increase"),
    [
        ({"control": 80, "fresher": 10, "ranker": 10}, 80),
        ({"control": 90, "boost": 0, "aaa": 10}, 60),
        ({"control": 70, "fresher": 10, "boost": 10, "ranker": 10}, 35),
    ],
)
def test_raised_traffic_draws_only_from_the_first(traffic, increase):
    for name in list(traffic)[1:]:
        raised = traffic | {"control": traffic["control"] - increase, name: traffic[name] + increase}
        assert find_moves(traffic, raised) == {("control", name)}


@pytest.mark.parametrize("values", [(1, 1, 1, 1, 1, 1), (5, 60, 5, 20, 10), (0, 2, 1, 3)])
def test_variant_sizes_are_proportional_to_traffic(values):
    traffic = {f"variant{index}": value for index, value in enumerate(values)}
    expected = {name: len(USERS) * value / sum(values) for name, value in traffic.items() if value}
    assert Counter(assign_variants(**traffic)) == pytest.approx(expected, abs=75)
