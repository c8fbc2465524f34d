import pytest

from feedloom import Event, Item
from tests.helpers import NOW, get_source_scores, make_like_events


@pytest.fixture
def engine(make_engine):
    engine = make_engine(nominators={"tag_affinity": {"limit": 100}})
    topics = "sport", "food", "art", "cars"
    engine.add_items(
        Item(f"{topic}{i}", created=NOW - 60 - i, tags=[topic, "all"]) for topic in topics for i in range(8)
    )
    return engine


def get_ids(engine, user="bob"):
    page = engine.feed(user, peek=True, limit=100)
    assert not page.degraded
    scores = get_source_scores(page, "tag_affinity")
    return sorted(scores, key=scores.get, reverse=True)


def test_tags_rank_by_frequency_and_a_tag_on_every_item_is_ignored(engine):
    engine.record(make_like_events("bob", "sport0", "sport1", "sport2", "sport3", "food0", "food1", "food2"))
    assert get_ids(engine) == [*(f"sport{i}" for i in range(4, 8)), *(f"food{i}" for i in range(3, 8))]
    assert get_ids(engine, "ann") == get_ids(engine, None) == []


def test_popular_item_precedes_newer_ones(engine):
    engine.record([*make_like_events("bob", "art0"), *make_like_events("ann", "art5")])
    assert get_ids(engine)[:2] == ["art5", "art1"]


def test_dislikes_outweigh_a_like(engine):
    engine.record(make_like_events("bob", "sport0", "food0"))
    assert {"sport7", "food7"} <= set(get_ids(engine))
    engine.record(Event("bob", f"sport{i}", "dislike") for i in (1, 2, 3))
    assert get_ids(engine) == [f"food{i}" for i in range(1, 8)]
