"""A synthetic dataset: a week of posts in one city, long-tailed likes, and active users with follows and exposures."""

from dataclasses import dataclass

import numpy as np

from feedloom import Event, Item

NOW = 1_800_000_000.0
WEEK_SECONDS = 7 * 86400
CITY_CENTRE = 40.75, -73.98
EVENT_BATCH_SIZE = 100_000
CONFIG = {
    "surfaces": {
        "home": {
            "rerank": {"max_per_author": 2},
            "nominators": {
                "item_similarity": {"limit": 300},
                "geohash": {},
                "subscribed_author": {"per_author": 5},
                "interacted_author": {},
                "similar_author": {},
                "cache": {},
                "trending": {"half_life": "6h"},
                "fresh": {},
            },
        }
    }
}


@dataclass
class Dataset:
    """Columns indexed by item. Item index n has the id "item-n", and likewise for users and authors."""

    rng: np.random.Generator
    authors: np.ndarray
    created: np.ndarray
    locations: np.ndarray  # shape (item_count, 2): latitude and longitude
    quality: np.ndarray
    likes: tuple[np.ndarray, np.ndarray, np.ndarray]  # user indices, item indices and timestamps, oldest first
    follows: dict[str, list[str]]  # author ids by active user
    exposures: dict[str, list[str]]  # item ids by active user
    now: float

    @property
    def active_users(self):
        """The ids of the users who request feeds."""
        return list(self.follows)

    def iter_items(self):
        """Yield every item. Each hundredth has the attribute `rare`."""
        columns = self.authors, self.created, *self.locations.T, self.quality
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for index, (author, created, lat, lon, quality) in enumerate(rows):
            yield Item(
                id=f"item-{index}",
                author=f"author-{author}",
                created=created,
                lat=lat,
                lon=lon,
                quality=quality,
                attributes={"rare": True} if index % 100 == 0 else None,
            )

    def iter_events(self):
        """Yield every like, oldest first."""
        for start in range(0, len(self.likes[0]), EVENT_BATCH_SIZE):
            columns = (column[start : start + EVENT_BATCH_SIZE].tolist() for column in self.likes)
            for user, item, timestamp in zip(*columns, strict=True):
                yield Event(user=f"user-{user}", item=f"item-{item}", type="like", time=timestamp)

    def sample_impressions(self, user):
        """Return an impression for each of `user`'s exposures, at a random time in the last week."""
        timestamps = self.now - WEEK_SECONDS * self.rng.random(len(self.exposures[user]))
        return [
            Event(user=user, item=item, type="impression", time=timestamp)
            for item, timestamp in zip(self.exposures[user], timestamps, strict=True)
        ]

    def sample_location(self):
        """Return a random (latitude, longitude) near the city centre."""
        return tuple(self.rng.normal(CITY_CENTRE, 0.03).tolist())

    def load_into(self, engine):
        """Write the whole dataset to `engine`, and build."""
        engine.add_items(self.iter_items())
        engine.record(self.iter_events())
        engine.build()
        self.load_active_users(engine)

    def load_active_users(self, engine):
        """Write the active users' follows and impressions to `engine`."""
        engine.follow_many((user, author) for user, authors in self.follows.items() for author in authors)
        engine.record(event for user in self.active_users for event in self.sample_impressions(user))


def generate_dataset(
    item_count=50_000,
    event_count=1_000_000,
    active_user_count=500,
    follows_per_user=100,
    exposures_per_user=1000,
    seed=0,
    now=NOW,
):
    """Return a random `Dataset` that ends at `now`. Active users are sampled from those with at least 25 likes."""
    rng = np.random.default_rng(seed)
    author_count = max(item_count // 10, 1)
    user_count = max(event_count // 50, 1)
    created = now - 60 - (WEEK_SECONDS - 60) * rng.random(item_count)
    item_weights = (rng.permutation(item_count) + 20.0) ** -0.95
    user_weights = np.exp(1.1 * rng.standard_normal(user_count))
    items = rng.choice(item_count, event_count, p=item_weights / item_weights.sum())
    users = rng.choice(user_count, event_count, p=user_weights / user_weights.sum())
    timestamps = created[items] + (now - created[items]) * rng.random(event_count)
    order = np.argsort(timestamps)
    active_indices = rng.permutation(np.flatnonzero(np.bincount(users) >= 25))[:active_user_count]

    def sample_ids_by_user(prefix, population_size, count):
        size = min(count, population_size // 2)
        return {
            f"user-{user}": [f"{prefix}-{index}" for index in rng.choice(population_size, size, replace=False)]
            for user in active_indices
        }

    return Dataset(
        rng=rng,
        authors=rng.integers(author_count, size=item_count),
        created=created,
        locations=rng.normal(CITY_CENTRE, (0.04, 0.05), (item_count, 2)),
        quality=0.5 + rng.random(item_count) / 2,
        likes=(users[order], items[order], timestamps[order]),
        follows=sample_ids_by_user("author", author_count, follows_per_user),
        exposures=sample_ids_by_user("item", item_count, exposures_per_user),
        now=now,
    )
