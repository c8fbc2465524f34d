"""A small fixed dataset, on which `expected/model.json` is scored.

No user acts twice on an item or on their own item, and no event is later than the clock.
"""

from feedloom import Engine, Event, Item

NOW = 1_800_000_000.0
ITEM_COUNT = 24
USERS = [f"user{index}" for index in range(8)]
TAGS = ["food", "bikes", "music", "travel", "books"]
NOMINATORS = {
    "fresh": {"weight": 0.5, "limit": 100},
    "trending": {"weight": 1.0, "limit": 100, "half_life": "6h"},
}


def make_items():
    return [
        Item(
            f"item{index}",
            author=f"author{index % 5}",
            created=NOW - 3_000_000 / 1.4**index,
            lat=40.7 + 0.004 * (index * 7 % 11),
            lon=-74.0 + 0.003 * (index * 5 % 13),
            tags=sorted({TAGS[index % 5], TAGS[index * index % 3]}),
            quality=0.1 + 0.035 * (index * 11 % ITEM_COUNT),
        )
        for index in range(ITEM_COUNT)
    ]


def make_events(items):
    events = []
    for user_index, user in enumerate(USERS):
        for step in range(3 + user_index):
            item = items[(user_index * user_index + 5 * step) % ITEM_COUNT]
            age = (NOW - item.created) * (1 + (3 * user_index + step) % 7) / 9
            event_type = ("view", "like", "save")[(user_index + step * step) % 3]
            events.append(Event(user, item.id, event_type, round(NOW - age)))
    return events


def compute_scores(ranker):
    """Return `{user: {item: score}}` for each user's whole feed under the `ranker` settings."""
    config = {"surfaces": {"home": {"nominators": NOMINATORS, "ranker": ranker}}}
    with Engine("memory://", config=config, clock=lambda: NOW) as engine:
        items = make_items()
        engine.add_items(items)
        engine.record(make_events(items))
        pages = {user: engine.feed(user, limit=ITEM_COUNT, location=(40.71, -73.99), peek=True) for user in USERS}
        assert not any(page.degraded for page in pages.values())
        return {user: {entry.id: entry.score for entry in page.entries} for user, page in pages.items()}
