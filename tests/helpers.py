"""Factories of test data."""

from feedloom import Event, Item

NOW = 1_800_000_000.0
MINUTE = 60
HOUR = 3600
DAY = 86400


def make_items(count, prefix="p", **fields):
    """Return items p0, p1, ..., a minute apart, newest first. A callable field is called with the item's index."""
    fields.setdefault("created", lambda n: NOW - MINUTE * (n + 1))
    return [
        Item(f"{prefix}{n}", **{name: value(n) if callable(value) else value for name, value in fields.items()})
        for n in range(count)
    ]


def make_ids(numbers, prefix="p"):
    return [f"{prefix}{n}" for n in numbers]


def make_like_events(user, *items, time=NOW):
    return [Event(user, item, "like", time) for item in items]


def get_source_scores(page, source):
    return {entry.id: entry.sources[source] for entry in page.entries if source in entry.sources}
