"""A small site that is treated as a large one, so that its engines share snapshots and load in the background."""

import math

from feedloom import Engine, Event
from tests.helpers import NOW, make_items

ITEM_COUNT = 120
LOCATION = (48.0, 2.0)


class SharedSite:
    def __init__(self, server, clock, parent_directory):
        self.server = server
        self.clock = clock
        self.parent_directory = parent_directory
        self.engines = []
        self.writer = self.open_engine()

    def open_engine(self, **options):
        self.engines.append(Engine(self.server.url, clock=self.clock, **options))
        return self.engines[-1]

    def start_worker(self, **options):
        engine = self.open_engine(**options)
        engine.warm()
        return engine

    def open_private_engine(self):
        """Return an engine that loads everything from Redis."""
        engine = self.open_engine()
        engine.service.runtime.replica.disable_sharing()
        return engine

    def dump_keys(self):
        return {key: self.server.client.dump(key) for key in self.server.client.scan_iter()}

    def restore_keys(self, backup):
        self.server.client.flushall()
        for key, value in backup.items():
            self.server.client.restore(key, 0, value)

    def populate(self):
        engine = self.writer
        engine.add_items(
            make_items(
                ITEM_COUNT,
                author=lambda index: f"a{index % 9}",
                tags=lambda index: [f"t{index % 3}"],
                title=lambda index: f"recipe number{index % 7} style{index % 5}",
                attributes=lambda index: {"price": index % 17},
                embedding=lambda index: [1.0, index % 5, index % 11],
                original=lambda index: f"p{index - 1}" if index % 30 == 29 else None,
                lat=LOCATION[0],
                lon=lambda index: LOCATION[1] + index / 1e4,
            )
        )
        engine.record(
            Event(f"u{user}", f"p{index}", "like", NOW - 50 + index - user)
            for user in range(20)
            for index in range(user, user + 6)
        )
        engine.follow("u1", "a1", "a2")
        engine.mute("u2", words=["number3"])
        engine.build()

    def list_files(self):
        return sorted(path for path in self.parent_directory.rglob("*") if path.is_file())


class _Score(float):
    """Popularity is rounded to 32 bits at a time that depends on when a process loaded it."""

    __hash__ = None

    def __eq__(self, other):
        return math.isclose(self, other, rel_tol=1e-7, abs_tol=1e-7)


def get_view(engine):
    return engine.service.runtime.replica.view


def read_pages(engine):
    requests = [
        ("u1", "home", {"location": LOCATION}),
        ("u2", "home", {"where": {"price": {"gte": 3, "lt": 9}}}),
        ("u1", "following", {}),
        (None, "nearby", {"location": LOCATION}),
        (None, "related", {"items": ["p5"]}),
    ]
    pages = [engine.feed(user, surface, peek=True, limit=40, **options) for user, surface, options in requests]
    return [[(entry.id, entry.title, _Score(entry.score), *entry.sources) for entry in page.entries] for page in pages]
