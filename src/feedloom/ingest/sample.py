"""A small, seeded synthetic dataset for the demo, the examples and the tests."""

import csv
import math
import os
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from feedloom.errors import InputError
from feedloom.ingest.dataset import Log
from feedloom.ingest.reader import read
from feedloom.records import Item

END_TIME = 1_750_000_000  # mid-June 2025
SECONDS_PER_DAY = 86_400
DAY_COUNT = 21
USER_COUNT = 240
AUTHOR_COUNT = 64
EMBEDDING_DIMENSION = 32

SUBTOPICS = {
    "baking": "sourdough, rye bread, croissants, bagels, lemon tart, focaccia, cinnamon buns, pizza dough",
    "cycling": "gravel rides, hill climbs, bikepacking, wheel truing, night rides, commuting, track racing, touring",
    "gardening": "tomatoes, compost, roses, balcony herbs, seed saving, fruit trees, wildflowers, garden ponds",
    "music": "jazz piano, synthesizers, choir singing, slide guitar, drumming, songwriting, cello, home recording",
    "hiking": "ridge walks, wild camping, map reading, coast paths, snowshoeing, hut tours, day hikes, scrambling",
    "photos": "film cameras, portraits, night skies, street photos, darkrooms, macro shots, old lenses, bird photos",
    "crafts": "pottery, knitting, wood carving, bookbinding, weaving, linocut, quilting, leatherwork",
    "games": "chess openings, crosswords, card games, go problems, tabletop RPGs, mahjong, pinball, speedcubing",
}
TEXTS_BY_TITLE = {  # templates for a subtopic
    "{} for beginners": "What to learn first about {}, and which mistakes to avoid.",
    "My year of {}": "Twelve months of {}: what worked and what did not.",
    "{} on a budget": "You can enjoy {} with borrowed and second-hand equipment.",
    "Five tips on {}": "Small habits that made me better at {}.",
    "Why I love {}": "How {} became the best part of my week.",
    "{}, step by step": "An illustrated guide to {}, from preparation to result.",
    "A weekend of {}": "Two days with friends, given entirely to {}.",
    "{} with kids": "How to share {} with children of any age.",
    "Notes on {}": "Observations and open questions about {}.",
    "Back to {}": "Starting {} again after a long break.",
}
CITY_LOCATIONS = {"Lisbon": (38.722, -9.139), "Toronto": (43.653, -79.383), "Melbourne": (-37.814, 144.963)}
_ADJECTIVES = "amber brisk calm dusty eager foggy gentle hazy icy jolly keen lucky misty nimble quiet rusty"
_ANIMALS = "otter heron fox lynx wren moth newt hare ibis koala marten owl pika seal tapir vole"
_EVENT_TYPE_WEIGHTS = {"view": 6, "like": 3, "save": 0.6, "comment": 0.5, "share": 0.3}

Record = dict[str, Any]


@dataclass(frozen=True)
class SampleUser:
    """A synthetic user. An author's items are on the topic `interests[0]`. `location` is (lat, lon) in degrees."""

    id: str
    interests: tuple[str, str]
    city: str
    location: tuple[float, float]


class World:
    """Users, items, follows, events and baskets. Events depend on interests, quality, follows and distance."""

    def __init__(self, seed: int = 1) -> None:
        self._random = Random(seed)
        names = self._random.sample(list(product(_ADJECTIVES.split(), _ANIMALS.split())), USER_COUNT)
        self.users = [self._generate_user(index, "-".join(name)) for index, name in enumerate(names)]
        self.items = self._generate_items(self.users[:AUTHOR_COUNT])
        self.item_topics: dict[str, str] = {item["item"]: item["tags"].partition("|")[0] for item in self.items}
        self.follows: list[Record] = []
        self.events: list[Record] = []
        for user in self.users:
            followees = self._sample_followees(user)
            self.follows += [{"user": user.id, "author": author} for author in followees]
            self.events += self._generate_events(user, followees)
        self.events.sort(key=lambda event: event["time"])
        self.baskets = self._group_baskets()

    def read(self) -> Log:
        """Return the dataset as a validated `Log`."""
        return read(items=self.items, follows=self.follows, events=self.events, baskets=self.baskets)

    def get_median_user(self) -> SampleUser:
        """Return the user with the median event count among those who are not authors."""
        event_counts = Counter(event["user"] for event in self.events)
        users = sorted(self.users[AUTHOR_COUNT:], key=lambda user: event_counts[user.id])
        return users[len(users) // 2]

    def make_new_item(self, topic: str) -> Item:
        """Return an item on `topic` that is not in the dataset. It has text and an embedding, but no author or tags."""
        subtopic = SUBTOPICS[topic].partition(", ")[0]
        title = f"Help me get started with {subtopic}"
        text = f"I have never tried {subtopic}."
        return Item("new", title=title, text=text, embedding=_generate_embedding(topic, subtopic, title))

    def save(self, directory: str | os.PathLike[str]) -> dict[str, Path]:
        """Write one CSV file per input kind to `directory`, and return the paths. Raise `InputError` if one exists."""
        tables = {"events": self.events, "items": self.items, "follows": self.follows, "baskets": self.baskets}
        paths = {kind: Path(directory, f"{kind}.csv") for kind in tables}
        try:
            for path in paths.values():
                if path.exists():
                    raise InputError(f"{path} exists already; choose another directory")
            Path(directory).mkdir(parents=True, exist_ok=True)
            for kind, records in tables.items():
                with paths[kind].open("w", encoding="utf-8", newline="") as file:
                    writer = csv.DictWriter(file, list(records[0]))
                    writer.writeheader()
                    writer.writerows(records)
        except OSError as error:
            raise InputError(f"cannot write to {directory}: {error.strerror}") from error
        return paths

    def _group_baskets(self) -> list[Record]:
        """Return the lines of the baskets. A basket has one user's items of one topic and day, if there are several."""
        groups: dict[tuple[str, str, int], list[Record]] = {}
        for event in self.events:
            key = (event["user"], self.item_topics[event["item"]], event["time"] // SECONDS_PER_DAY)
            groups.setdefault(key, []).append(event)
        baskets = [events for events in groups.values() if len(events) > 1]
        return [
            {"basket": f"b{number}", "item": event["item"], "time": events[-1]["time"]}
            for number, events in enumerate(baskets, 1)
            for event in events
        ]

    def _generate_user(self, index: int, user_id: str) -> SampleUser:
        topics = list(SUBTOPICS)
        primary_topic = topics.pop(index % len(topics))
        city = self._random.choice(list(CITY_LOCATIONS))
        return SampleUser(
            id=user_id,
            interests=(primary_topic, self._random.choice(topics)),
            city=city,
            location=self._sample_location(CITY_LOCATIONS[city], sigma_degrees=0.015),
        )

    def _sample_location(self, centre: tuple[float, float], sigma_degrees: float) -> tuple[float, float]:
        lat, lon = (round(self._random.gauss(coordinate, sigma_degrees), 5) for coordinate in centre)
        return lat, lon

    def _generate_items(self, authors: list[SampleUser]) -> list[Record]:
        items: list[Record] = []
        for topic, subtopics in SUBTOPICS.items():
            topic_authors = [author for author in authors if author.interests[0] == topic]
            for subtopic, (title_template, text_template) in product(subtopics.split(", "), TEXTS_BY_TITLE.items()):
                author = self._random.choice(topic_authors)
                title = title_template.format(subtopic)
                lat, lon = self._sample_location(author.location, sigma_degrees=0.005)
                items.append(
                    {
                        "author": author.id,
                        "created": END_TIME - self._random.randrange(DAY_COUNT * SECONDS_PER_DAY),
                        "lat": lat,
                        "lon": lon,
                        "tags": f"{topic}|{subtopic}",
                        "quality": round(self._random.betavariate(4, 2), 2),
                        "title": title[0].upper() + title[1:],
                        "text": text_template.format(subtopic),
                        "embedding": _generate_embedding(topic, subtopic, title),
                    }
                )
        items.sort(key=lambda item: item["created"])
        return [{"item": f"p{number}", **item} for number, item in enumerate(items, 1)]

    def _sample_followees(self, user: SampleUser) -> list[str]:
        authors = self.users[:AUTHOR_COUNT]
        candidates = [author.id for author in authors if author.interests[0] in user.interests and author != user]
        return self._random.sample(candidates, self._random.randint(2, 5))

    def _generate_events(self, user: SampleUser, followees: list[str]) -> list[Record]:
        activity = self._random.lognormvariate(0, 0.4)
        events = []
        for item in self.items:
            probability = 0.25 if self.item_topics[item["item"]] in user.interests else 0.008
            probability *= activity * item["quality"]
            if item["author"] in followees:
                probability *= 2
            if math.dist(user.location, (item["lat"], item["lon"])) < 1:
                probability *= 1.5
            if item["author"] == user.id or self._random.random() > probability:
                continue
            time = item["created"] + round(self._random.expovariate(1 / (2 * SECONDS_PER_DAY)))
            (event_type,) = self._random.choices(list(_EVENT_TYPE_WEIGHTS), list(_EVENT_TYPE_WEIGHTS.values()))
            if time <= END_TIME:
                events.append({"user": user.id, "item": item["item"], "type": event_type, "time": time})
        return events


def _generate_embedding(*labels: str) -> list[float]:
    """Return the sum of one random vector for each of `labels`, so that items with a common label are similar."""
    generators = [Random(label) for label in labels]
    return [round(sum(generator.gauss() for generator in generators), 2) for _ in range(EMBEDDING_DIMENSION)]
