from itertools import pairwise
from random import Random

import pytest

from feedloom import Event
from feedloom.ingest import Basket, Follow, read
from feedloom.ingest.sample import END_TIME, World


def test_event_order_is_independent_of_row_order():
    random = Random(0)
    rows = [
        (float(random.randrange(9)), random.choice(["é", "a", "B", "10", "9"]), f"i{random.randrange(12)}", event_type)
        for event_type in ["view", "like"] * 300
    ]
    with read(events=[dict(zip(("time", "user", "item", "type"), row, strict=True)) for row in rows]) as log:
        assert [(e.time, e.user, e.item, e.type) for e in log.events()] == sorted(rows)
        assert [e.user for e in log.events(by_user=True)] == sorted(row[1] for row in rows)
        columns = log.event_columns()
        assert len(log.event_columns()) == len(set(rows))
    codes = zip(columns.time, columns.user, columns.item, columns.type, strict=True)
    decoded = [(t, columns.users[u], columns.items[i], columns.types[k]) for t, u, i, k in codes]
    assert sorted(decoded) == sorted(set(rows))
    assert [row[:2] for row in decoded] == sorted(row[:2] for row in decoded)


def test_order_of_simultaneous_events_is_independent_of_ids_and_rows():
    rows = [{"user": f"u{user}", "item": f"sku{item}", "time": 1} for user in range(300) for item in range(8)]
    orders = []
    for events in (rows, rows[::-1]):
        with read(events=events) as log:
            orders.append(log.event_columns().item.reshape(300, 8).tolist())
    assert orders[0] == orders[1]
    assert len({pair for order in orders[0] for pair in pairwise(order)}) == 8 * 7
    assert len(set(map(tuple, orders[0]))) > 290


def test_successive_windows_give_each_record_once(write_file):
    with read(
        items=write_file("item,created\nlate,30\nundated,\nearly,10\n"),
        follows=write_file("user,author\nb,a\nb,a\n"),
        baskets=write_file("basket,item,time\n2,x,25\n1,y,5\n2,w,15\n1,x,5\n1,x,5\n"),
        events=write_file("user,item,time\nu,early,20\nu,late,20.001\nv,early,\n"),
    ) as log:
        assert log.counts == {"items": 3, "follows": 1, "baskets": 2, "events": 3}
        assert (log.last_moment, log.undated) == (30, {"items": 1, "follows": 1, "events": 1})
        assert [item.id for item in log.items(until=20)] == ["undated", "early"]
        assert [item.id for item in log.items(after=20)] == ["late"]
        assert (list(log.follows(until=20)), list(log.follows(after=20))) == ([Follow("b", "a", None)], [])
        assert list(log.baskets(until=20)) == [Basket("1", ["x", "y"], 5)]
        assert list(log.baskets(after=20)) == [Basket("2", ["w", "x"], 25)]
        assert list(log.events(until=20)) == [Event("v", "early", "view", 0), Event("u", "early", "view", 20)]
        assert log.count("events", after=20, until=float("inf")) == 1


def test_the_last_row_of_an_item_is_kept_and_unknown_items_are_noted(write_file):
    with read(
        items=write_file("item,title\n7,old\n7,new\n"), events=write_file("user,item,time\nu,007,1\nu,7,1\n")
    ) as log:
        assert [item.title for item in log.items()] == ["new"]
        assert log.notes == [
            "Item rows replaced by a later row with the same id: 1.",
            "Events on ids that are not among the items, which are never served: 1.",
        ]


def test_ids_that_differ_in_case_or_normalisation_stay_distinct(write_file):
    with read(baskets=write_file("basket,item\n1,Café\n1,cafe\u0301\n")) as log:
        assert next(log.baskets()).items == ["Café", "cafe\u0301"]
        assert log.notes[0].endswith(r"are distinct: 'Caf\xe9' and 'cafe\u0301'.")


def test_the_sample_dataset_is_seeded_and_follows_user_interests(tmp_path):
    world = World(3)
    assert world.events == World(3).events != World(4).events
    interests = {user.id: user.interests for user in world.users}
    matches_interest = [world.item_topics[event["item"]] in interests[event["user"]] for event in world.events]
    assert 0.85 < sum(matches_interest) / len(matches_interest) < 0.98
    with world.read() as log, read(**world.save(tmp_path)) as saved:
        assert (list(log.items()), list(log.events())) == (list(saved.items()), list(saved.events()))
        assert (log.notes, log.undated.keys()) == ([], {"follows"})
        assert END_TIME - 3600 < log.last_moment <= END_TIME


@pytest.mark.parametrize(("name", "events", "items"), [("deskdrop", 72_312, 2_987), ("travel", 74_522, 11_851)])
def test_public_datasets_are_read_completely(external_data_directory, name, events, items):
    directory = external_data_directory / "data" / name
    with read(events=directory / "events.csv.gz", items=directory / "items.csv.gz") as log:
        assert (log.counts, log.undated) == ({"items": items, "events": events}, {})
