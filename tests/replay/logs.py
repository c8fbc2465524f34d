"""Small synthetic logs with known patterns."""

from random import Random

from feedloom import ingest
from feedloom.replay import replay
from tests.helpers import MINUTE, NOW


def make_social_records(event_count=1500, user_count=60, seed=0):
    """A post is created before every fifth event. User n mostly views recent posts with tag n % 4."""
    rng = Random(seed)
    items = []
    events = []
    for index in range(event_count):
        time = NOW + index * MINUTE
        if index % 5 == 0:
            location = {"lat": 40 + rng.random() / 50, "lon": rng.random() / 50}
            author = f"u{rng.randrange(user_count)}"
            tag = f"t{rng.randrange(4)}"
            items.append({"item": f"p{len(items)}", "author": author, "created": time - 1, "tags": tag} | location)
        user = rng.randrange(user_count * (index + event_count) // (2 * event_count))  # the user base grows
        preferred = [item for item in items[-40:] if item["tags"] == f"t{user % 4}" or rng.random() < 0.03]
        events.append(
            make_event(f"u{user}", rng.choice(preferred or items)["item"], time, rng.choice(["view", "like"]))
        )
    follows = [
        {"user": f"u{n}", "author": f"u{(n + 4) % user_count}", "time": NOW + n * 20 * MINUTE}
        for n in range(user_count)
    ]
    return {"events": events, "items": items, "follows": follows}


def make_basket_records(basket_count=300, dated=True):
    """Each basket contains two or three items from one of twelve categories."""
    rng = Random(0)
    rows = []
    for index in range(basket_count):
        category = rng.randrange(12)
        time = {"time": NOW + index * MINUTE} if dated else {}
        rows += [
            {"basket": f"b{index}", "item": f"s{category}-{n}"} | time for n in rng.sample(range(4), 2 + index % 2)
        ]
    return {"baskets": rows}


def make_event(user, item, time, event_type="view"):
    return {"user": user, "item": item, "type": event_type, "time": time}


def make_home_config(**table):
    return {"surfaces": {"home": table}}


NEWEST_CONFIG = make_home_config(nominators={"fresh": {}}, ranker={"kind": "merged"})


def replay_records(records, configs=None, **options):
    with ingest.read(**records) as log:
        return replay(log, configs, **{"baselines": False, "builds": 1} | options)
