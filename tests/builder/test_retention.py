import pytest

from feedloom import ConfigError, Event, Item
from tests.helpers import DAY, NOW, get_source_scores, make_items, make_like_events

EVERYTHING = {"nominators": {"fresh": {"max_age": "9999d"}}, "exposure": "off"}
TRENDING = {"nominators": {"trending": {"half_life": "9999d"}}}


def get_event_history(engine, user):
    return [(event["item"], event["type"], event["time"]) for event in engine.export_user(user)["events"]]


def test_nothing_is_deleted_unless_retention_is_set(make_engine, clock):
    engine = make_engine()
    engine.add_items(make_items(2))
    engine.record(make_like_events("ann", "p0", "draft"))
    before = engine.export_user("ann"), engine.get_items(["p0", "p1"])
    clock.now += 20 * 365 * DAY
    engine.build()
    assert (engine.export_user("ann"), engine.get_items(["p0", "p1"])) == before


def test_expired_events_are_deleted_and_not_restored_by_a_redelivery(make_engine, clock):
    engine = make_engine({"retention": {"events": "30d"}}, **TRENDING)
    engine.add_items(make_items(3))
    old = make_like_events("ann", "p0", "p1")
    engine.record([*old, *make_like_events("ann", "p1", time=NOW + 20 * DAY)])
    clock.now += 31 * DAY
    engine.build()
    engine.record(old)
    assert get_event_history(engine, "ann") == [("p1", "like", NOW + 20 * DAY)]
    assert get_source_scores(engine.feed(None), "trending") == {"p1": pytest.approx(3, rel=0.01)}
    engine.undo([Event("ann", "p1", "like")])
    assert engine.feed(None).ids == []


def test_expired_user_is_deleted_unless_they_have_relationships(make_engine, clock, client):
    engine = make_engine({"retention": {"events": "1d"}})
    engine.add_items(make_items(1))
    engine.record([event for user in ("visitor", "fan", "star", "keen") for event in make_like_events(user, "p0")])
    engine.follow("fan", "star")
    engine.set_interests("keen", ["jazz"])
    clock.now += 2 * DAY
    engine.build()
    assert len(set(client.scan_iter("*:u:*"))) == sum(map(client.scard, client.scan_iter("*:people"))) == 3
    assert (engine.export_user("fan")["follows"], engine.export_user("keen")["interests"]) == (["star"], ["jazz"])


def test_expired_items_keep_only_removals_and_referenced_ids(make_engine, clock):
    engine, other = make_engine({"retention": {"items": "10d"}}, **EVERYTHING), make_engine(**EVERYTHING)
    engine.add_items([*make_items(4, title="old"), Item("new", created=NOW + 9 * DAY)])
    engine.record(make_like_events("ann", "p0"))
    engine.remove_items(["p1"])
    assert len(other.feed(None).ids) == 3
    clock.now += 11 * DAY
    engine.build()
    assert engine.get_items(["p0", "p1", "p2"]) == [None] * 3
    assert other.feed(None).ids == make_engine(**EVERYTHING).feed(None).ids == ["new"]
    assert get_event_history(engine, "ann") == [("p0", "like", NOW)]
    engine.add_items([Item("p1"), Item("p2")])
    assert other.feed(None).ids == ["p2", "new"]


def test_deleting_an_original_does_not_expose_its_repost(make_engine, clock):
    engine = make_engine({"retention": {"items": "10d"}}, **EVERYTHING)
    engine.add_items([Item("secret", "ann"), Item("repost", "bob", NOW + 9 * DAY, original="secret")])
    engine.set_audience("ann", "followers")
    clock.now += 11 * DAY
    engine.build()
    assert engine.feed(None).ids == []
    clock.now += 11 * DAY
    engine.build()
    assert engine.get_items(["secret", "repost"]) == [None, None]


def test_deleting_the_last_item_does_not_publish_drafts(make_engine, clock):
    engine = make_engine({"retention": {"items": "10d"}}, **EVERYTHING)
    engine.add_items(make_items(2))
    clock.now += 11 * DAY
    engine.build()
    engine.record(make_like_events("ann", "draft", time=clock.now))
    assert make_engine(**EVERYTHING).feed(None).ids == []
    engine.add_items([Item("p0"), Item("p1")])
    assert sorted(engine.feed(None).ids) == ["p0", "p1"]


def test_referenced_id_is_deleted_with_its_last_event(make_engine, clock):
    engine = make_engine({"retention": {"events": "10d"}}, **EVERYTHING)
    engine.record(
        [*make_like_events("ann", "gone", "liked", "bought"), *make_like_events("bob", "liked", time=NOW + 5 * DAY)]
    )
    engine.add_baskets({"order": ["bought"]})
    clock.now += 11 * DAY
    engine.build()
    assert sorted(engine.feed(None).ids) == ["bought", "liked"]


def test_a_retention_of_zero_is_rejected(make_engine):
    with pytest.raises(ConfigError, match=r"retention\.events"):
        make_engine({"retention": {"events": 0}})


def test_the_last_item_to_be_deleted_does_not_hide_a_later_repost_of_it(make_engine, clock):
    engine = make_engine({"retention": {"items": "10d"}}, **EVERYTHING)
    engine.add_items(make_items(1))
    clock.now += 11 * DAY
    engine.build()
    engine.add_items([Item("again", original="p0")])
    assert engine.feed("bob", pins={"p0": 1}).ids == ["again"]


def test_added_and_removed_items_do_not_accumulate(make_engine, clock, client):
    engine = make_engine({"retention": {"events": "1d", "items": "1d"}}, **EVERYTHING)
    entry_counts = []
    for day in range(6):
        items = make_items(30, f"day{day}-", created=clock.now, author=f"author{day}")
        engine.add_items(items)
        engine.record(make_like_events("ann", *engine.feed("ann").ids, time=clock.now))
        engine.remove_items([*(item.id for item in items), f"never-added{day}"])
        clock.now += 1.5 * DAY
        engine.build()
        entry_counts.append(sum(client.hlen(key) for key in set(client.scan_iter("*:item*", count=1000))))
    assert entry_counts[-1] == entry_counts[2]
    clock.now += 1.5 * DAY
    engine.build()
    assert sum(map(client.hlen, set(client.scan_iter("*:items:*", count=1000)))) == 1  # it records that items are added


def test_removal_holds_while_its_id_is_imported_again(make_engine, clock):
    engine = make_engine({"retention": {"items": "10d"}}, **EVERYTHING)
    engine.add_items([Item("banned", created=NOW)])
    engine.remove_items(["banned"])
    for _ in range(4):
        clock.now += 25 * DAY
        engine.add_items([Item(f"new{clock.now}")])
        engine.build()
        engine.add_items([Item("banned", created=NOW)])
        assert engine.why(None, "banned").rule == "removed"


@pytest.mark.parametrize(
    ("retention", "expected_ids"),
    [({"items": "1d"}, ["banned", "new"]), ({"items": "1d", "removals": "99d"}, ["new"]), ({"events": "1d"}, ["new"])],
)
def test_removal_of_a_deleted_item_expires_only_by_its_retention(make_engine, clock, retention, expected_ids):
    engine = make_engine({"retention": retention}, **EVERYTHING)
    engine.remove_items(["banned"])
    for _ in range(3):
        clock.now += 2 * DAY
        engine.build()
    engine.add_items([Item("banned"), Item("new")])
    assert sorted(engine.feed(None).ids) == expected_ids
