import pytest

from feedloom import Event, Item
from tests.helpers import DAY, NOW, make_ids, make_items, make_like_events

FRESH = {"nominators": {"fresh": {}}, "ranker": {"kind": "merged"}}
LOCATION = 48.0, 11.0


def get_stage_and_rule(explanation):
    return explanation.stage, explanation.rule


def test_a_served_item_has_the_position_score_and_sources_of_its_entry(make_engine, client):
    engine = make_engine()
    engine.add_items(make_items(40, author=lambda i: f"a{i % 7}"))
    engine.record(like for i in range(9) for like in make_like_events(f"u{i}", *make_ids(range(i, 30, 4))))
    engine.follow("u1", "a3")
    engine.build()
    explanations = {item: engine.why("u1", item, limit=8) for item in make_ids(range(40))}
    page = engine.feed("u1", limit=8)
    served = sorted(
        (explanation for explanation in explanations.values() if explanation.stage == "served"),
        key=lambda explanation: explanation.position,
    )
    assert [(explanation.item, explanation.score, explanation.sources) for explanation in served] == [
        (entry.id, entry.score, entry.sources) for entry in page.entries
    ]
    assert [explanation.position for explanation in served] == list(range(1, 9))
    assert {get_stage_and_rule(engine.why("u1", item)) for item in page.ids} == {("exposure", "seen")}


def test_each_eligibility_rule_is_named_with_the_items_potential_sources(make_engine):
    engine = make_engine(**FRESH, max_age="1d")
    default_fields = {"created": NOW - 1, "lat": LOCATION[0], "lon": LOCATION[1], "tags": ["food"]}
    fields_by_rule = {
        "removed": {},
        "expired": {"expires": NOW},
        "own": {"author": "bob"},
        "blocked": {"author": "blocker"},
        "audience": {"author": "private"},
        "acted": {},
        "excluded": {},
        "filter": {"tags": ["cars"]},
        "max_distance": {"lat": 50.0},
        "future": {"created": NOW + 1},
        "max_age": {"created": NOW - 2 * DAY},
    }
    engine.add_items(Item(rule, **default_fields | fields) for rule, fields in fields_by_rule.items())
    engine.remove_items(["removed"])
    engine.block("blocker", "bob")
    engine.set_audience("private", "followers")
    engine.record(make_like_events("bob", "acted", "unknown"))
    request = {"exclude": ["excluded"], "location": LOCATION, "max_distance": 5, "tags": ["food"]}
    assert engine.feed("bob", **request).ids == []
    for rule in (*fields_by_rule, "unknown"):
        explanation = engine.why("bob", rule, **request)
        assert (*get_stage_and_rule(explanation), explanation.position) == ("eligibility", rule, None)
        assert list(explanation.sources) == ([] if rule in ("future", "max_age") else ["fresh"]), rule
    assert get_stage_and_rule(engine.why("bob", "absent")) == ("eligibility", "unknown")


def test_exposure_rules_distinguish_seen_held_and_cursor(make_engine):
    engine = make_engine(**FRESH, exposure="impressed")
    engine.add_items(make_items(3))
    engine.feed("bob", limit=2)
    engine.record([Event("bob", "p0", "impression")])
    assert [get_stage_and_rule(engine.why("bob", item)) for item in ("p0", "p1")] == [
        ("exposure", "seen"),
        ("exposure", "held"),
    ]
    assert get_stage_and_rule(engine.why(None, "p0", cursor=engine.feed(None, limit=1).cursor)) == (
        "exposure",
        "cursor",
    )


def test_an_item_drops_out_at_nomination_then_merge_then_rerank(make_engine):
    engine = make_engine(nominators={"fresh": {"limit": 6}}, ranker={"kind": "merged"}, candidates=4)
    engine.add_items(make_items(7))
    explanations = [engine.why("bob", item, limit=2) for item in make_ids([6, 5, 3, 1])]
    assert list(map(get_stage_and_rule, explanations)) == [
        ("nomination", None),
        ("merge", "candidates"),
        ("rerank", "limit"),
        ("served", None),
    ]
    assert [(bool(explanation.sources), explanation.rank) for explanation in explanations] == [
        (False, None),
        (True, None),
        (True, 4),
        (True, 2),
    ]
    assert str(explanations[0]) == "'p6' drops out at nomination: no nominator proposed it within its limit."
    rejected = explanations[2]
    assert str(rejected) == (
        "'p3' drops out at rerank: it ranks 4 of 4, and the page holds 2. "
        f"Proposed by fresh ({rejected.sources['fresh']:.3g}); "
        f"merged score {rejected.merged:.3g}, ranked score {rejected.score:.3g}."
    )


@pytest.mark.parametrize(
    ("rule", "rerank", "fields"),
    [
        ("max_per_author", {"max_per_author": 1}, {"author": "ann"}),
        ("max_per_tag", {"max_per_tag": 1}, {"tags": ["food"]}),
        ("layout", {"author_spacing": 1}, {"author": "ann"}),
        ("repost", {}, {"original": "source"}),
    ],
)
def test_the_rerank_rule_that_dropped_an_item_is_named(make_engine, rule, rerank, fields):
    engine = make_engine(**FRESH, rerank=rerank)
    engine.add_items([*make_items(3), *make_items(2, **fields)])
    assert engine.feed(None, limit=2).ids == ["p0", "p2"]
    assert get_stage_and_rule(engine.why(None, "p1", limit=2)) == ("rerank", rule)


def test_an_item_from_a_fallback_or_a_pin_is_served(make_engine):
    engine = make_engine(nominators={"subscribed_author": {}}, fallback=["fresh"])
    engine.add_items(make_items(4, author=lambda i: f"a{i}"))
    engine.follow("bob", "a2")
    explanations = [engine.why("bob", item, limit=3, pins={"p3": 1}) for item in ("p3", "p2", "p0", "p1")]
    assert [(explanation.position, *explanation.sources) for explanation in explanations] == [
        (1, "pinned"),
        (2, "subscribed_author"),
        (3, "fresh"),
        (None, "fresh"),
    ]


def test_why_creates_no_keys(make_engine, client):
    engine = make_engine()
    engine.add_items(make_items(30))
    keys_before = set(client.scan_iter())
    assert engine.why("bob", "p0", request_id="r", peek=False).stage == "served"
    assert set(client.scan_iter()) == keys_before


def test_fallback_candidate_beyond_the_remaining_positions_is_rejected_by_the_limit(make_engine):
    engine = make_engine(nominators={"subscribed_author": {}}, fallback=["fresh"])
    engine.add_items(make_items(4, author=lambda i: "ann" if i >= 2 else f"a{i}"))
    engine.follow("bob", "ann")
    assert engine.feed("bob", limit=3, peek=True).ids == ["p2", "p3", "p0"]
    assert get_stage_and_rule(engine.why("bob", "p1", limit=3)) == ("rerank", "limit")
