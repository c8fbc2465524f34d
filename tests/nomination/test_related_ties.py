from collections import Counter

import pytest

from feedloom import Item
from tests.helpers import NOW, get_source_scores

ITEM_IDS = [f"mug{index}" for index in range(120)]


def add_equal_items(engine):
    engine.add_items(Item(item_id, created=NOW - 60, tags=["mugs"]) for item_id in ITEM_IDS)
    engine.build()


def get_related(engine, item_id, limit=4, **options):
    return engine.feed(None, "related", items=[item_id], limit=limit, **options)


@pytest.mark.parametrize("source", ["tags", "baskets"])
def test_equal_items_are_all_shown_as_related(make_engine, source):
    engine = make_engine()
    item_ids = ITEM_IDS if source == "tags" else ITEM_IDS[:40]
    if source == "tags":
        add_equal_items(engine)
    else:
        engine.add_baskets({"order": item_ids})
    pages = [get_related(engine, item_id).ids for item_id in item_ids]
    counts = Counter(item_id for page in pages for item_id in page)
    assert len(counts) >= 0.9 * len(item_ids)
    assert max(counts.values()) <= 12
    assert get_related(make_engine(), item_ids[0]).ids == pages[0]


def test_each_equal_item_is_in_equally_many_neighbour_lists_with_one_score(make_engine):
    engine = make_engine()
    add_equal_items(engine)
    lists = [get_source_scores(get_related(engine, item_id, limit=100), "item_similarity") for item_id in ITEM_IDS]
    assert Counter(item_id for scores in lists for item_id in scores) == dict.fromkeys(ITEM_IDS, 50)
    assert len({score for scores in lists for score in scores.values()}) == 1


def test_chronological_scroll_with_request_items_skips_no_tied_item(make_engine):
    engine = make_engine(nominators={"fresh": {}}, ranker={"kind": "newest"}, exposure="off")
    add_equal_items(engine)
    page = engine.feed("bob", items=["mug0"])
    served = list(page.ids)
    while page.cursor:
        page = engine.feed("bob", items=["mug0"], cursor=page.cursor)
        served += page.ids
    assert sorted(served) == sorted(ITEM_IDS[1:])
