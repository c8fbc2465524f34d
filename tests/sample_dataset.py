"""A small dataset with every kind of write, and readers of all observable state, for comparing two engines."""

import math
import random

from feedloom import Event, Item
from tests.helpers import DAY, HOUR, NOW

SPECIAL_CHARACTER_IDS = ['{a}: "b"\n', " 007 ", "NULL", "é\u2028*"]
USERS = [*(f"u{n}" for n in range(36)), *SPECIAL_CHARACTER_IDS]
ITEMS = [*(f"p{n}" for n in range(116)), *SPECIAL_CHARACTER_IDS]
EXTRA_ITEM_IDS = ["draft", "banned", "repost"]
LOCATION = 48.85, 2.35


def generate_writes(seed=0, events=900):
    """Return the (method name, arguments) of a sequence of idempotent engine calls that ends with a build."""
    rng = random.Random(seed)

    def make_item(item_id):
        tags = rng.sample(["a|b", "c", "d,e"], 2)
        quality = rng.random()
        return Item(
            item_id,
            author=rng.choice(USERS),
            created=NOW - DAY * rng.random(),
            lat=rng.gauss(LOCATION[0], 0.01),
            lon=rng.gauss(LOCATION[1], 0.01),
            tags=tags,
            quality=quality,
            title=f"Title of {item_id}",
            expires=NOW + DAY,
            attributes={"size": [7, "XL"], "new": True},
        )

    def sample_events(event_types, count):
        item_ids = rng.choices(ITEMS, [1 / (n + 9) for n in range(len(ITEMS))], k=count)
        return [Event(rng.choice(USERS), item, rng.choice(event_types), NOW - HOUR * rng.random()) for item in item_ids]

    log = sample_events(["view", "view", "like", "like", "save", "dislike"], events)
    calls = [
        ("add_items", [[*map(make_item, ITEMS), Item("repost", "u1", original="p7")]]),
        ("follow_many", [[(user, author) for user in USERS for author in rng.sample(USERS, 3)]]),
        *[("record", [log[start::6]]) for start in range(6)],
        ("record", [[Event("u2", "draft", "like", NOW), *sample_events(["impression"], 300)]]),
        ("undo", [[*log[:30], Event("u3", "never", "like", NOW)]]),
        ("add_baskets", [{f"order {n}": rng.sample(ITEMS[-30:], 4) for n in range(40)}]),
        ("remove_items", [["p3", "banned"]]),
        ("block", ["u4", "u5", SPECIAL_CHARACTER_IDS[0]]),
        ("set_audience", ["u6", "followers"]),
        ("set_audience", ["u7", "nobody"]),
        ("set_interests", ["u8", ["c"]]),
        ("forget_user", ["u9"]),
    ]
    return [*calls, ("build", [])]


def apply_writes(engine, calls=None):
    for method, arguments in calls or generate_writes():
        getattr(engine, method)(*arguments)
    return engine


def read_user_data(engine):
    users = {user: engine.export_user(user) for user in USERS}
    for user, export in users.items():
        export["items"].sort(key=lambda item: item["id"])
        export["seen"] = [name for name, seen in zip(ITEMS, engine.seen(user, ITEMS), strict=True) if seen]
    return users


class Score(float):
    """A float whose equality tolerates the rounding error of a different summation order."""

    def __eq__(self, other):
        return math.isclose(self, other, rel_tol=1e-7)


def get_entry_scores(entry):
    return entry.id, Score(entry.score), {name: Score(score) for name, score in entry.sources.items()}


def read_pages(engine, peek=True):
    requests = [(user, surface, {"location": LOCATION}) for user in USERS[::3] for surface in ("home", "following")]
    requests += [(None, "home", {"limit": 200}), ("u1", "nearby", {"location": LOCATION})]
    requests += [("u1", surface, {"items": [name]}) for name in ITEMS[-6:] for surface in ("related", "cart")]
    pages = []
    for user, surface, options in requests:
        # Scores depend on earlier pages. This call stores and reads them, which otherwise takes up to a real second.
        engine.get_item_stats(ITEMS[:1])
        pages.append(engine.feed(user, surface, peek=peek, **options))
    assert not any(page.degraded for page in pages)
    return [list(map(get_entry_scores, page.entries)) for page in pages]


def read_state(engine):
    return read_user_data(engine), engine.get_items(ITEMS + EXTRA_ITEM_IDS), read_pages(engine)


def run_scenario(engine, call=lambda method, *arguments: method(*arguments)):
    """Apply the writes through `call`. Returns the state before the build, after it, and after serving pages.

    Before the build, trending scores come from the deltas that writes sent, so double counting is visible there.
    """
    *calls, _ = generate_writes()
    for method, arguments in calls:
        call(getattr(engine, method), *arguments)
    pages_before_build = read_pages(engine)
    call(engine.build)
    return pages_before_build, read_pages(engine, peek=False), read_state(engine)
