"""Request and surface controls: pins, boosts, slots, weights, interests, request ids and supplied lists."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from feedloom import InputError, Item
from tests.helpers import DAY, HOUR, MINUTE, NOW, make_ids, make_items, make_like_events

FRESH = {"nominators": {"fresh": {}}, "ranker": {"kind": "merged"}}


@pytest.fixture
def create_engine(make_engine):
    """Return a factory of engines that share ten items, by ten authors, tagged "even" and "odd"."""
    make_engine().add_items(make_items(10, author=lambda i: f"a{i}", tags=lambda i: ["odd" if i % 2 else "even"]))
    return lambda **home: make_engine(**FRESH | home)


def test_a_pin_takes_its_position_whether_or_not_it_was_nominated(create_engine):
    engine = create_engine(nominators={"fresh": {"limit": 5}}, rerank={"pins": {"p9": 2}})
    page = engine.feed("bob", limit=4, pins={"p0": 4}, peek=True)
    assert page.ids == ["p1", "p9", "p2", "p0"]
    assert (page.entries[1].reason, page.entries[1].sources) == ("Pinned", {"pinned": 1.0})
    assert engine.feed("bob", limit=3, pins={"p8": 2}, peek=True).ids == ["p0", "p8", "p1"]
    assert engine.feed("bob", limit=3, pins={"p9": 1}, peek=True).ids == ["p9", "p0", "p1"]
    assert engine.feed("bob", limit=1, peek=True).ids == ["p0"]


def test_a_pin_obeys_eligibility_and_exposure(create_engine):
    engine = create_engine(rerank={"pins": {"p9": 1, "p8": 2, "absent": 3}})
    engine.block("bob", "a8")
    assert engine.feed("bob", limit=3).ids == ["p9", "p0", "p1"]
    assert engine.feed("bob", limit=3).ids == ["p2", "p3", "p4"]


def test_a_pin_keeps_its_position_on_a_page_that_a_fallback_fills(create_engine):
    engine = create_engine(nominators={"subscribed_author": {}}, fallback=["fresh"])
    engine.follow("bob", "a5")
    request = {"limit": 5, "pins": {"p9": 3, "p8": 5}, "peek": True}
    assert engine.feed("bob", **request).ids == ["p5", "p0", "p9", "p1", "p8"]
    assert engine.why("bob", "p9", **request).position == 3


def test_a_page_that_ends_early_still_has_its_pins(create_engine):
    assert create_engine(nominators={"fresh": {"limit": 2}}).feed(None, pins={"p9": 15}).ids == ["p0", "p1", "p9"]


def test_a_pin_counts_towards_its_authors_cap(make_engine):
    engine = make_engine(**FRESH, rerank={"max_per_author": 2})
    engine.add_items(make_items(8, author=lambda i: "ann" if i in (0, 1, 2, 7) else f"a{i}"))
    assert engine.feed(None, limit=4, pins={"p7": 4}).ids == ["p0", "p3", "p4", "p7"]


def test_two_pins_cannot_share_a_position(create_engine):
    with pytest.raises(InputError, match="pins: 'p1' and 'p2' both have position 3"):
        create_engine().feed(None, pins={"p1": 3, "p2": 3})


def test_boosts_multiply_the_scores_of_an_item_an_author_or_a_tag(create_engine):
    base_scores = {entry.id: entry.score for entry in create_engine().feed(None).entries}
    engine = create_engine(rerank={"boosts": [{"tag": "odd", "factor": 0.5}, {"tag": "absent", "factor": 9}]})
    page = engine.feed(None, boosts=[{"item": "p9", "factor": 100}, {"author": "a8", "factor": 10}])
    factors = {"p9": 50, "p8": 10} | dict.fromkeys(make_ids([1, 3, 5, 7]), 0.5)
    assert {entry.id: entry.score for entry in page.entries} == pytest.approx(
        {item_id: score * factors.get(item_id, 1) for item_id, score in base_scores.items()}
    )
    assert page.ids == make_ids([9, 8, 0, 2, 4, 6, 1, 3, 5, 7])


def test_slots_are_reserved_for_new_items_and_released_when_there_are_none(make_engine):
    nominators = {"trending": {}, "fresh": {"weight": 0.01, "max_age": "1h", "slots": [2, 5]}}
    engine = make_engine(nominators=nominators, ranker={"kind": "merged"}, candidates=10)
    engine.add_items([*make_items(40, created=NOW - DAY), *make_items(3, "new")])
    engine.record(make_like_events("cy", *make_ids(range(40))))
    pages = [engine.feed("bob", limit=6).ids for _ in range(3)]
    assert [len(ids) for ids in pages] == [6, 6, 6]
    new_item_positions = [{item: i for i, item in enumerate(ids, 1) if item.startswith("new")} for ids in pages]
    assert new_item_positions == [{"new0": 2, "new1": 5}, {"new2": 2}, {}]


def test_weights_can_be_overridden_for_one_request(create_engine):
    engine = create_engine(nominators={"fresh": {}, "trending": {"weight": 0}})
    engine.record(make_like_events("cy", "p9"))
    assert engine.feed(None, limit=1, weights={"trending": 5}).ids == ["p9"]
    assert engine.feed(None, weights={"trending": 1, "fresh": 0}).ids == ["p9"]
    assert engine.feed(None, limit=1).ids == ["p0"]
    assert engine.feed(None, weights={"fresh": 0}).ids == []
    with pytest.raises(InputError, match="no nominator 'trendng'; did you mean 'trending'"):
        engine.feed(None, weights={"trendng": 1})


def test_declared_interests_affect_a_new_users_first_page_under_the_defaults(make_engine):
    engine = make_engine()
    topics = ["news", "sport", "music", "food", "chess"]
    engine.add_items(make_items(300, author=lambda i: f"a{i}", tags=lambda i: [topics[i % 5]]))
    engine.record(like for i in range(30) for like in make_like_events(f"u{i}", *make_ids(range(i % 4, 100, 5))))
    engine.build()

    def count_chess_items(user, **request):
        return sum(entry.item.tags == ("chess",) for entry in engine.feed(user, peek=True, **request).entries)

    assert count_chess_items("new") <= 4
    engine.set_interests("new", ["chess"])
    assert count_chess_items("new") == count_chess_items(None, interests=["chess"]) >= 8
    engine.set_interests("new", [])
    assert count_chess_items("new") <= 4


@pytest.mark.parametrize("exposure", ["served", "impressed", "off"])
def test_a_request_id_repeats_its_page_from_any_engine(create_engine, clock, exposure):
    engine = create_engine(exposure=exposure)
    first_page = engine.feed("bob", limit=3, request_id="r1")
    engine.add_items([Item("newer")])
    clock.now += MINUTE
    repeated_page = create_engine(exposure=exposure).feed("bob", limit=3, request_id="r1")
    assert repeated_page == first_page
    assert (first_page.repeated, repeated_page.repeated, repeated_page.entries[0].author) == (False, True, "a0")
    assert engine.feed("bob", limit=3, request_id="r2", cursor=repeated_page.cursor).ids == ["newer", "p3", "p4"]


def test_a_request_id_belongs_to_one_user_and_surface_and_expires(create_engine, clock):
    engine = create_engine()
    engine.feed("bob", limit=2, request_id=1)
    assert not engine.feed("cy", request_id=1).repeated
    assert engine.feed("bob", "following", request_id=1).ids == []
    clock.now += HOUR
    assert engine.feed("bob", limit=2, request_id=1).ids == ["p2", "p3"]


def test_concurrent_retries_get_one_page(create_engine):
    engine = create_engine()
    with ThreadPoolExecutor(6) as pool:
        pages = list(pool.map(lambda _: engine.feed("bob", limit=2, request_id="r"), range(6)))
    assert [page.ids for page in pages] == [["p0", "p1"]] * 6
    assert sum(not page.repeated for page in pages) == 1
    assert engine.feed("bob", limit=2).ids == ["p2", "p3"]


def test_a_repeated_page_omits_items_that_have_become_ineligible(create_engine):
    engine = create_engine()
    engine.feed("bob", limit=6, request_id="r")
    engine.remove_items(["p0"])
    engine.block("a1", "bob")
    engine.set_audience("a2", "nobody")
    engine.forget_user("a3")
    engine.record(make_like_events("bob", "p4"))
    assert engine.feed("bob", limit=6, request_id="r").ids == ["p4", "p5"]


def test_rank_orders_only_the_callers_items_and_records_no_exposure_by_default(create_engine):
    engine = create_engine(fallback=["fresh"], rerank={"pins": {"p0": 1}})
    engine.remove_items(["p2"])
    assert engine.rank("bob", ["p7", "p2", "p3", "absent", "p3"]).ids == ["p3", "p7"]
    assert engine.rank("bob", []).ids == []
    assert engine.rank("bob", ["p7", "p3"], limit=1, peek=False).ids == ["p3"]
    assert engine.rank("bob", ["p7", "p3"]).ids == ["p7"]


def test_rank_takes_the_callers_scores_as_one_more_source(create_engine):
    page = create_engine(nominators={}).rank(None, {"p1": 0.2, "p5": 0.9, "p3": -1})
    assert [(entry.id, entry.sources["supplied"]) for entry in page.entries] == [("p5", 0.9), ("p1", 0.2), ("p3", -1)]


def test_shares_and_slots_do_not_reorder_a_supplied_list(create_engine):
    engine = create_engine(nominators={"fresh": {"limit": 1, "weight": 0.01, "share": 0.9, "slots": [1]}})
    assert engine.rank(None, {"p0": 1, "p5": 9}).ids == ["p5", "p0"]


def test_rank_keeps_a_list_that_is_longer_than_the_surfaces_candidates(make_engine):
    engine = make_engine(nominators={"fresh": {"weight": 9}}, candidates=5)
    engine.add_items(make_items(300))
    assert sorted(engine.rank(None, make_ids(range(100, 300))).ids) == make_ids(range(100, 300))


@pytest.mark.parametrize(("factor", "expected"), [(1.01, [0, 1, 2]), (2, [0, 2, 1]), (4, [2, 0, 1])])
def test_in_time_order_a_boost_divides_the_age(make_engine, factor, expected):
    engine = make_engine()
    engine.add_items(make_items(3, author="ann"))
    engine.follow("bob", "ann")
    assert engine.feed("bob", "following", boosts=[{"item": "p2", "factor": factor}]).ids == make_ids(expected)
