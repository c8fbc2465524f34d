"""A/B test variants, as seen through `feed`."""

from collections import Counter

import pytest

from feedloom import Engine
from tests.helpers import make_items


def make_ab_config(**traffic):
    variants = {name: {"traffic": share} for name, share in traffic.items()}
    return {"surfaces": {name: {"nominators": {"fresh": {}}, "variants": variants} for name in ("home", "other")}}


def get_variants(engine, surface="home"):
    return [engine.feed(f"user-{n}", surface, limit=0, peek=True).variant for n in range(600)]


def test_variant_overrides_only_its_own_settings_and_is_named_on_the_page(make_engine):
    variants = {"control": {}, "short": {"nominators": {"fresh": {"limit": 1}}}}
    engine = make_engine(nominators={"fresh": {"reason": "Just in"}}, variants=variants)
    engine.add_items(make_items(3))
    pages = [engine.feed(user) for user in (*range(20), None)]
    outcomes = {(page.variant, len(page.ids), page.entries[0].reason) for page in pages}
    assert outcomes == {("control", 3, "Just in"), ("short", 1, "Just in"), (None, 3, "Just in")}


def test_assignment_is_stateless_proportional_and_independent_per_surface(server):
    engine = Engine(server.url, config=make_ab_config(a=3, b=1, off=0))
    assignments = get_variants(engine)
    assert server.client.dbsize() == 0
    assert Counter(assignments) == {"a": pytest.approx(450, abs=35), "b": pytest.approx(150, abs=35)}
    assert assignments == get_variants(
        Engine(server.url, config=make_ab_config(b=1, a=3, off=0), namespace="elsewhere")
    )
    joint_counts = Counter(zip(assignments, get_variants(engine, "other"), strict=True))
    assert joint_counts["b", "b"] == pytest.approx(600 / 16, abs=20)


def test_assignment_is_stable_across_releases(make_engine):
    engine = make_engine(make_ab_config(a=1, b=1))
    assert "".join(engine.feed(n, peek=True).variant for n in range(12)) == "aaaaaabababa"


def test_raising_the_second_variants_traffic_removes_no_user_from_it(server):
    before, after = (
        get_variants(Engine(server.url, config=make_ab_config(a=100 - percent, b=percent))) for percent in (5, 30)
    )
    assert set(zip(before, after, strict=True)) == {("a", "a"), ("a", "b"), ("b", "b")}


def test_zero_total_traffic_assigns_no_variant(make_engine):
    assert make_engine(make_ab_config(a=0, b=0)).feed("bob").variant is None
