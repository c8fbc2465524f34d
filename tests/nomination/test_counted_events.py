"""Which events shape interests, neighbours and `friends`: votes, repeats, authors' own events and future dates."""

from itertools import permutations

import pytest

from feedloom import Event, Item
from tests.helpers import DAY, NOW, get_source_scores, make_like_events

CONFIG = {
    "surfaces": {
        name: {"exposure": "off", "repeats": True, "nominators": {name: options}}
        for name, options in {"item_similarity": {}, "next_item": {}, "friends": {"fewest": 1, "depth": 10}}.items()
    }
}
FUTURE = NOW + 3650 * DAY


@pytest.fixture
def engine(make_engine):
    """The neighbour of each of a0, b0 and c0 is a1, b1 and c1 respectively."""
    engine = make_engine(CONFIG)
    engine.add_items(Item(f"{topic}{index}", "author", NOW - DAY) for topic in "abc" for index in range(2))
    engine.record(
        event for topic in "abc" for event in make_like_events(f"{topic}-fan", f"{topic}0", f"{topic}1", time=NOW - 99)
    )
    engine.build()
    return engine


def get_scores(engine, user, nominator="item_similarity", **options):
    return get_source_scores(engine.feed(user, nominator, **options), nominator)


def add_friends(engine, user, *friends):
    engine.follow_many(pair for friend in friends for pair in [(user, friend), (friend, user)])


def test_latest_vote_shapes_interests_in_any_delivery_order(engine):
    votes = [("like", NOW - 30), ("dislike", NOW - 20), ("like", NOW - 10)]
    engine.record(make_like_events("early", "a0", time=NOW - 30) + make_like_events("late", "a0", time=NOW - 10))
    for index, order in enumerate(permutations(votes)):
        user = f"u{index}"
        for vote in order:
            engine.record([Event(user, "a0", *vote)])
        assert get_scores(engine, user) == get_scores(engine, "late") != {}
        engine.undo([Event(user, "a0", *votes[2])])
        assert get_scores(engine, user) == {}
        engine.undo([Event(user, "a0", *votes[1])])
        assert get_scores(engine, user) == get_scores(engine, "early")


@pytest.mark.parametrize("nominator", ["item_similarity", "next_item"])
@pytest.mark.parametrize(
    ("votes", "is_neighbour"),
    [
        ({"dislike": NOW - 20, "like": NOW - 10}, True),
        ({"like": NOW - 20, "dislike": NOW - 10}, False),
        ({"like": NOW - 20, "dislike": FUTURE}, True),
        ({"dislike": NOW - 20, "like": FUTURE}, False),
    ],
)
def test_neighbours_use_the_vote_in_force(engine, nominator, votes, is_neighbour):
    engine.record(
        [*make_like_events("ann", "a0", time=NOW - 30), *(Event("ann", "b0", *vote) for vote in votes.items())]
    )
    engine.build()
    assert ("b0" in get_scores(engine, None, nominator, items=["a0"])) == is_neighbour


@pytest.mark.parametrize("nominator", ["item_similarity", "next_item"])
def test_author_cannot_make_their_item_a_neighbour(engine, nominator):
    engine.record(make_like_events("ann", "a0", "own", time=NOW - 30))
    engine.add_items([Item("own", "ann", NOW - DAY)])
    engine.build()
    assert list(get_scores(engine, None, nominator, items=["a0"])) == ["a1"]


def test_repeats_shape_the_users_own_interests(engine):
    engine.record([Event("ann", "b0", "view", NOW), *(Event("ann", "a0", "view", NOW - age) for age in range(1, 6))])
    scores = get_scores(engine, "ann")
    assert scores["a1"] > scores["b1"] > 0


@pytest.mark.parametrize("elapsed", [0, 365 * DAY])
def test_future_dated_events_do_not_change_interests(engine, clock, elapsed):
    engine.record(Event("ann", "b0", "view", FUTURE + index) for index in range(1500))
    engine.record([Event("ann", "a0", "dislike", FUTURE)])
    clock.now += elapsed
    engine.record(make_like_events("ann", "a0", time=clock.now) + make_like_events("control", "a0", time=clock.now))
    assert get_scores(engine, "ann") == get_scores(engine, "control") != {}


def test_friend_counts_once_for_an_item_and_not_for_their_own(engine):
    add_friends(engine, "ann", "bob", "author")
    engine.record(Event("bob", "a0", "comment", NOW - age) for age in range(5))
    engine.record(make_like_events("author", "b0"))
    assert get_scores(engine, "ann", "friends") == pytest.approx({"a0": 1})


def test_friends_uses_the_vote_in_force_and_skips_future_dated_events(engine):
    add_friends(engine, "ann", "bob")
    engine.record(Event("bob", "c0", "comment", FUTURE + index) for index in range(20))
    engine.record(make_like_events("bob", "a0", "b0", time=NOW - 10))
    engine.record([Event("bob", "a0", "dislike", NOW), Event("bob", "b0", "dislike", FUTURE)])
    assert list(get_scores(engine, "ann", "friends")) == ["b0"]
