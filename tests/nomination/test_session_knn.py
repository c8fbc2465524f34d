import random
from collections import Counter, defaultdict

import pytest

from feedloom import ConfigError, Event, Item
from feedloom.builder import build
from feedloom.index import sessions, timed_lists
from feedloom.storage.keys import get_partition, hash_user_id
from tests.helpers import NOW, get_source_scores, make_items

SUPPORTERS = "ann", "cy", "di"


def make_session(user, *items, event_type="view", start=NOW - 1000):
    return [Event(user, item, event_type, start + position) for position, item in enumerate(items)]


def get_scores(engine, user="bob", name="session_knn", **options):
    page = engine.feed(user, peek=True, limit=100, **options)
    assert not page.degraded
    return get_source_scores(page, name)


@pytest.fixture(params=["live", "built"])
def engine(request, make_engine):
    """Three users went from p0 to p1, and bob has viewed p0."""
    engine = make_engine(nominators={"session_knn": {}})
    engine.add_items(make_items(5))
    engine.record([event for user in SUPPORTERS for event in make_session(user, "p0", "p1")])
    engine.record(make_session("bob", "p0"))
    if request.param == "built":
        engine.build()
    assert list(get_scores(engine)) == ["p1"]
    return engine


def test_item_needs_three_distinct_users(engine):
    for user in SUPPORTERS[:2]:
        engine.record([Event(user, "p2", event_type, NOW - 9) for event_type in ("view", "like", "purchase")])
    assert list(get_scores(engine)) == ["p1"]
    engine.record([Event("di", "p2", "view", NOW - 9)])
    assert list(get_scores(engine)) == ["p1", "p2"]


def test_request_items_are_seeds_for_an_anonymous_user(engine):
    assert list(get_scores(engine, None, items=["p0"])) == ["p1"]
    assert get_scores(engine, None) == get_scores(engine, None, items=["unknown"]) == {}


@pytest.mark.parametrize(
    "retract",
    [
        lambda engine: engine.undo([Event("ann", "p1", "view")]),
        lambda engine: engine.undo([Event("ann", "p0", "view")]),
        lambda engine: engine.forget_user("ann"),
        lambda engine: engine.record([Event("ann", "p1", "dislike")]),
        lambda engine: engine.update_item("p1", author="ann"),
    ],
)
def test_retraction_applies_without_a_build(engine, make_engine, retract):
    retract(engine)
    assert get_scores(engine) == get_scores(make_engine(nominators={"session_knn": {}})) == {}


def test_erasure_during_a_build_is_not_stored(engine, make_engine, monkeypatch):
    scan_events = build.scan_events

    def scan_with_erasures(context, partition):
        writer = context.writer
        renew_lease = writer.renew_lease

        def erase_and_renew():
            if get_partition(hash_user_id("ann")) == partition:
                make_engine().forget_user("ann")
            return renew_lease()

        monkeypatch.setattr(writer, "renew_lease", erase_and_renew)
        scan = yield from scan_events(context, partition)
        monkeypatch.setattr(writer, "renew_lease", renew_lease)
        late_counts.extend(segment.late_deltas.shape[0] for segment in scan.segments)
        return scan

    late_counts = []
    monkeypatch.setattr(build, "scan_events", scan_with_erasures)
    engine.build()
    assert sum(late_counts) == 2
    assert get_scores(engine) == {}


def test_future_event_counts_from_its_time(engine, clock):
    engine.record(Event(user, "p2", "view", NOW + 60) for user in SUPPORTERS)
    assert list(get_scores(engine)) == ["p1"]
    clock.now += 60
    assert list(get_scores(engine)) == ["p1", "p2"]


def test_index_survives_growth_of_the_catalogue(engine):
    engine.record(Event(user, "p2", "view", NOW - 9) for user in SUPPORTERS)
    expected = get_scores(engine)
    engine.add_items(Item(f"extra{index}") for index in range(2000))
    assert get_scores(engine) == expected


def test_types_restricts_the_events_of_other_users(engine, make_engine):
    public = make_engine(nominators={"session_knn": {"types": ["like"]}, "all": {"kind": "session_knn"}})
    engine.record([event for user in SUPPORTERS for event in make_session(user, "p0", "p2", event_type="like")])
    assert list(get_scores(public)) == ["p2"]
    public.build()
    assert list(get_scores(public)) == ["p2"]
    assert set(get_scores(public, name="all")) == {"p1", "p2"}


@pytest.mark.parametrize("options", [{"min_users": 1}, {"mode": "next"}, {"position_decay": -1}, {"depth": 0}])
def test_invalid_option_is_rejected(make_engine, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        make_engine(nominators={"session_knn": options})


def score_by_brute_force(events, seed, mode, depth):
    """Return the scores for a request with the one item `seed`. Each pair has at most one of `events`."""
    histories = defaultdict(list)
    for event in sorted(events, key=lambda event: event.time):
        histories[event.user].append(event)
    anchors = sorted((event for event in events if event.item == seed), key=lambda event: event.time)[-depth:]
    scores = Counter()
    user_counts = Counter()
    for anchor in anchors:
        history = histories[anchor.user]
        for position, event in enumerate(history):
            distance = abs(position - history.index(anchor))
            if event.item != seed and (distance <= 6 if mode == "around" else position >= len(history) - 8):
                weight = 0.8**distance if mode == "around" else 2 ** ((event.time - NOW) / 1000)
                scores[event.item] += weight / len(anchors) ** 0.25
                user_counts[event.item] += 1
    return {item: score for item, score in scores.items() if user_counts[item] >= 2}


@pytest.mark.parametrize("client", ["redis"], indirect=True)
@pytest.mark.parametrize("max_interactions", [150, 1000])
@pytest.mark.parametrize("mode", ["around", "latest"])
def test_scores_match_brute_force_in_any_arrival_order(make_engine, monkeypatch, mode, max_interactions):
    monkeypatch.setattr(timed_lists, "_MIN_SPARE_ENTRIES", 8)  # forces compactions
    monkeypatch.setattr(sessions, "_MIN_SPARE_USERS", 2)
    generator = random.Random(max_interactions)
    pairs = generator.sample([(f"u{user}", f"p{item}") for user in range(25) for item in range(30)], 400)
    events = [Event(user, item, "view", NOW - 1 - index) for index, (user, item) in enumerate(pairs)]
    undone = generator.sample(events, 40)
    remaining = [event for event in events[:max_interactions] if event not in undone]
    options = {"mode": mode, "min_users": 2, "depth": 9, "half_life": 1000, "max_interactions": max_interactions}
    engine = make_engine(nominators={"session_knn": options})
    engine.add_items(make_items(30))
    generator.shuffle(events)
    for start in range(0, len(events), 20):
        engine.record(events[start : start + 20])
        if start == 200:
            engine.build()
        get_scores(engine)
    engine.undo(undone)
    other_engine = make_engine(nominators={"session_knn": options})
    for seed in ("p0", "p1", "p2", "p3"):
        scores = get_scores(engine, None, items=[seed])
        assert scores
        assert scores == get_scores(other_engine, None, items=[seed])
        assert scores == pytest.approx(score_by_brute_force(remaining, seed, mode, depth=9))
