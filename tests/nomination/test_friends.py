import pytest

from feedloom import Event
from tests.helpers import NOW, get_source_scores, make_items, make_like_events


@pytest.fixture
def engine(make_engine):
    engine = make_engine(nominators={"friends": {"fewest": 1}})
    engine.add_items(make_items(5))
    engine.follow_many([("bob", "ann"), ("ann", "bob"), ("bob", "cy"), ("cy", "bob"), ("bob", "star")])
    return engine


def get_friend_scores(engine, user="bob"):
    return get_source_scores(engine.feed(user, peek=True), "friends")


def test_scores_sum_over_friends_and_decay_with_age(engine):
    engine.record(
        [
            *make_like_events("ann", "p0", "p1"),
            *make_like_events("cy", "p0", time=NOW - 1800),
            *make_like_events("cy", "p2", time=NOW - 4800),
        ]
    )
    assert get_friend_scores(engine) == pytest.approx({"p0": 1.5, "p1": 1, "p2": 1 / 3})
    assert get_friend_scores(engine, None) == {}


def test_private_events_and_one_way_follows_are_ignored(engine):
    engine.record([Event("ann", "p0", event_type) for event_type in ("view", "click", "save", "purchase", "dislike")])
    engine.record(make_like_events("star", "p1"))
    assert get_friend_scores(engine) == {}


def test_default_requires_three_active_friends(engine, make_engine):
    engine.follow_many([("bob", "di"), ("di", "bob")])
    default_engine = make_engine(nominators={"friends": {}})
    engine.record([*make_like_events("ann", "p0"), *make_like_events("cy", "p1")])
    assert get_friend_scores(default_engine) == {}
    engine.record(make_like_events("di", "p2"))
    assert [entry.reason for entry in default_engine.feed("bob").entries] == ["Recommended for you"] * 3


@pytest.mark.parametrize(
    "apply_change",
    [
        lambda engine: engine.block("ann", "bob"),
        lambda engine: engine.block("bob", "ann"),
        lambda engine: engine.unfollow("ann", "bob"),
        lambda engine: engine.set_audience("ann", "nobody"),
        lambda engine: engine.forget_user("ann"),
        lambda engine: engine.undo(make_like_events("ann", "p0")),
    ],
)
def test_friends_events_are_excluded_immediately_after_a_privacy_change(engine, apply_change):
    engine.record([*make_like_events("ann", "p0"), *make_like_events("cy", "p1")])
    apply_change(engine)
    assert list(get_friend_scores(engine)) == ["p1"]
