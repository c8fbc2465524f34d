import pytest

from feedloom import Event, InputError, Item
from tests.helpers import NOW, make_items, make_like_events


@pytest.fixture
def engine(make_engine):
    engine = make_engine()
    engine.add_items(make_items(14, author=lambda n: f"a{n}", tags=lambda n: [f"t{n}"]))
    return engine


def suggest_ids(engine, user, limit=20):
    return [suggestion.id for suggestion in engine.suggest_authors(user, limit)]


def test_new_user_gets_interests_then_popular_then_recent_authors(engine, make_engine):
    assert make_engine(namespace="empty").suggest_authors("new") == []
    engine.record(make_like_events("bob", "p5"))
    assert suggest_ids(engine, None, 3) == ["a5", "a0", "a1"]
    engine.set_interests("new", ["T9", "unknown"])
    reasons = [(suggestion.id, suggestion.reason) for suggestion in engine.suggest_authors("new", 3)]
    assert reasons == [("a9", "Posts about your interests"), ("a5", "Popular now"), ("a0", "Posted recently")]
    assert len(engine.suggest_authors("new")) == 10


def test_follow_graph_ranks_by_shared_follows_and_ignores_suspended_users(engine):
    engine.follow_many([("ann", "bob"), ("ann", "cy"), ("bob", "a8"), ("bob", "a9"), ("cy", "a9")])
    assert suggest_ids(engine, "ann", 2) == ["a9", "a8"]
    engine.suspend_user("bob")
    assert suggest_ids(engine, "ann", 2) == ["a9", "a0"]


def test_similar_authors_come_from_the_build(engine):
    engine.record([event for user in ("bob", "cy") for event in make_like_events(user, "p7", "p8")])
    engine.record([Event(f"u{n}", "p1", "like") for n in range(9)])
    engine.follow("ann", "a7")
    engine.build()
    (suggestion,) = engine.suggest_authors("ann", 1)
    assert (suggestion.id, suggestion.reason) == ("a8", "Like authors you follow or enjoy")


def test_hidden_authors_are_never_suggested(engine):
    engine.add_items([Item("scheduled", "a14", created=NOW + 60)])
    engine.follow("a1", *(f"a{n}" for n in range(15)))
    engine.follow("a0", "a1")
    engine.block("a0", "a2")
    engine.block("a3", "a0")
    engine.mute("a0", authors=["a4"])
    engine.suspend_user("a5")
    engine.forget_user("a6")
    engine.set_audience("a7", "nobody")
    engine.set_audience("a8", "followers")
    engine.remove_items(["p9"])
    engine.update_item("p10", expires=NOW - 1)
    engine.record([Event("a0", "p11", "dislike")])
    engine.feed("a0")
    assert sorted(suggest_ids(engine, "a0")) == ["a12", "a13"]


@pytest.mark.parametrize("limit", [-1, 1.5, None, 10**6])
def test_invalid_limit_is_rejected(engine, limit):
    with pytest.raises(InputError, match="limit"):
        engine.suggest_authors("ann", limit)
