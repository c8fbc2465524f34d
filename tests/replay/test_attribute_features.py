"""User and request attributes as features of the learned ranker."""

import random

import pytest

from feedloom import Engine, Item, ingest
from feedloom.replay import fit

LANGUAGES = ["en", "de", "fr", "es"]
COLOURS = ["red", "green", "blue"]
START_TIME = 1_700_000_000


def get_colour(time):
    return COLOURS[round(time) % len(COLOURS)]


def test_fit_learns_that_attributes_match_items(tmp_path):
    """Each user has one event, so only attributes predict it: the user's language and the request's colour."""
    pytest.importorskip("lightgbm")
    rng = random.Random(0)
    items = [
        {"item": f"{lang}-{colour}-{n}", "lang": lang, "tags": [colour], "created": START_TIME - 1}
        for lang in LANGUAGES
        for colour in COLOURS
        for n in range(2)
    ]
    languages = {f"u{n}": rng.choice(LANGUAGES) for n in range(1100)}
    events = [
        {"user": user, "item": f"{lang}-{get_colour(time)}-{rng.randrange(2)}", "time": time}
        for time, (user, lang) in enumerate(languages.items(), START_TIME)
    ]
    config = {"surfaces": {"home": {"nominators": {"fresh": {}}}}}
    with ingest.read(items=items, events=events, reading=ingest.Reading(attributes=["lang"])) as log:
        log.user_attributes = {user: {"speaks": [lang], "email": user} for user, lang in languages.items()}
        log.request_attributes = lambda user, time: {"theme": get_colour(time).upper()}
        result = fit(log, config, new_nominators=False, trials=1, requests=400)
    assert result.choice == "learned"
    engine = Engine("memory://", config=result.save(tmp_path / "fitted"), clock=lambda: START_TIME + 1100)
    engine.add_items(
        Item(row["item"], created=row["created"], tags=row["tags"], attributes={"lang": row["lang"]}) for row in items
    )
    engine.set_user_attributes("new", {"speaks": "fr"})
    assert set(engine.feed("new", limit=2, request_attributes={"theme": "BLUE"}).ids) == {"fr-blue-0", "fr-blue-1"}
    assert '"u1' not in (tmp_path / "fitted" / "home.ranker.json").read_text()
