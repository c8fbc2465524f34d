"""`trending` with `count = "people"` counts each user once for an item, from their first event on it."""

import fakeredis
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedloom import Engine, Event
from tests.helpers import NOW, get_source_scores, make_items

CONFIG = {"surfaces": {"home": {"nominators": {"trending": {"count": "people", "half_life": "100s"}}}}}
EVENTS = st.tuples(
    st.sampled_from(["ann", "bob"]),
    st.sampled_from(["p0", "p1"]),
    st.sampled_from(["view", "like"]),
    st.sampled_from([NOW - 100, NOW - 200, NOW - 300]),
)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(["record", "record", "undo"]), EVENTS), min_size=4, max_size=12))
def test_counts_match_brute_force_in_any_order_and_after_a_build(steps):
    engine = Engine(fakeredis.FakeRedis(server=fakeredis.FakeServer()), config=CONFIG, clock=lambda: NOW)
    engine.add_items(make_items(2, created=NOW - 1000))
    for method, event in steps:
        getattr(engine, method)([Event(*event)])
        engine.feed(None)
    remaining_events = {event for method, event in steps if method == "record"} - {
        event for method, event in steps if method == "undo"
    }

    def assert_counts(users):
        first_event_times = {
            (user, item): time for user, item, _, time in sorted(remaining_events, key=lambda event: -event[3])
        }
        expected = {}
        for (user, item), time in first_event_times.items():
            if user in users:
                expected[item] = expected.get(item, 0) + 2 ** ((time - NOW) / 100)
        assert get_source_scores(engine.feed(None), "trending") == pytest.approx(expected, rel=0.05)

    assert_counts({"ann", "bob"})
    engine.build()
    assert_counts({"ann", "bob"})
    engine.forget_user("ann")
    assert_counts({"bob"})
