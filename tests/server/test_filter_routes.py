"""Attribute filters, mutes and user attributes over HTTP."""

import pytest


@pytest.fixture
def shop(api):
    items = [{"id": "mug", "title": "Blue mug", "tags": ["Kitchen"], "created": 10}, {"id": "hat", "created": 20}]
    api.post_ok("items", items)
    api.post_ok("items/attributes", {"mug": {"price": 9.99, "sale": None}, "hat": {"price": 25, "lang": "de"}})
    return api


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"where": {"price": {"gte": 5, "lt": 20.5}}}, "mug"),
        ({"where": {"lang": {"not": {"user": "languages"}}}}, "mug"),
        ({"where": {"price": {"gt": {"request": "floor"}}}, "request_attributes": {"floor": 9.99}}, "hat"),
        ({"exclude_tags": ["kitchen"]}, "hat"),
        ({"since": "1970-01-01T00:00:15Z"}, "hat"),
    ],
)
def test_feed_accepts_filters(shop, options, expected):
    shop.post_ok("users/attributes", {"user": "bob", "attributes": {"languages": ["de"]}})
    assert shop.get_feed_ids("bob", **options) == [expected]


def test_mute_and_unmute(shop):
    shop.post_ok("mute", {"user": "bob", "words": ["BLUE"], "authors": [7]})
    assert shop.get_feed_ids("bob") == ["hat"]
    shop.post_ok("unmute", {"user": "bob", "words": ["blue"]})
    assert shop.get_feed_ids("bob") == ["mug"]
    assert shop.post_ok("users/export", {"user": "bob"})["mutes"]["authors"] == ["7"]
