"""Generated event logs, in each of which a different signal predicts a user's next item."""

import numpy as np

from feedloom import Event, Item
from tests.helpers import DAY, HOUR, NOW

_DURATION = 60 * DAY


def _make_events(users, items):
    times = np.linspace(NOW - _DURATION, NOW, len(users), endpoint=False)
    return [Event(f"u{user}", f"p{item}", "like", time) for user, item, time in zip(users, items, times, strict=True)]


def _make_old_items(count):
    return [Item(f"p{n}", created=NOW - 2 * _DURATION - n * HOUR) for n in range(count)]


def generate_dense_log(event_count):
    """Few users with long histories. Each user prefers one of 12 clusters of items."""
    rng = np.random.default_rng(1)
    users = rng.integers(event_count // 40, size=event_count)
    clusters = np.where(rng.random(event_count) < 0.8, users % 12, rng.integers(12, size=event_count))
    return _make_old_items(960), _make_events(users, clusters * 80 + (80 * rng.random(event_count) ** 2).astype(int))


def generate_sparse_log(event_count):
    """About two events for each user, on items with a long tail of popularity and no other structure."""
    rng = np.random.default_rng(2)
    appeal = rng.permutation(1 / np.arange(1, 4001))
    users = rng.integers(event_count // 2, size=event_count)
    return _make_old_items(4000), _make_events(users, rng.choice(4000, event_count, p=appeal / appeal.sum()))


def generate_news_log(event_count):
    """A steady stream of items, of which users choose among the newest."""
    rng = np.random.default_rng(3)
    item_count = event_count // 4
    created = np.linspace(NOW - _DURATION - HOUR, NOW - HOUR, item_count, endpoint=False)
    indices = np.maximum(np.arange(event_count) // 4 - rng.geometric(0.15, event_count) + 1, 0)
    items = [Item(f"p{n}", created=time) for n, time in enumerate(created)]
    return items, _make_events(rng.integers(event_count // 10, size=event_count), indices)


def generate_order_log(event_count):
    """Orders of ten items from one of 30 clusters. The events of an order have the same time."""
    rng = np.random.default_rng(4)
    order_count = event_count // 10
    events = []
    for order, time in enumerate(np.linspace(NOW - _DURATION, NOW, order_count, endpoint=False)):
        items = rng.integers(30) * 30 + rng.choice(30, 10, replace=False)
        events += [Event(f"u{order}", f"p{item}", "purchase", time) for item in items]
    return _make_old_items(900), events
