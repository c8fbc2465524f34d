"""Ranking by engagement rates, and Thompson sampling on the built-in `home`."""

from collections import Counter

import numpy as np
import pytest

from feedloom import Engine, Event, Item
from feedloom.index.catalogue import Catalogue
from feedloom.index.feedback_caps import FeedbackCaps
from feedloom.storage.feedback_rows import SERVED, TRIAL
from tests.helpers import HOUR, MINUTE, NOW


def make_trials(item, impression_count, click_count, user_prefix=None):
    """Return one impression from each of `impression_count` users, and a click from the first `click_count`."""
    users = [f"{user_prefix or item}-user{i}" for i in range(impression_count)]
    impressions = [Event(user, item, "impression", NOW - 2 * MINUTE) for user in users]
    return impressions + [Event(user, item, "click", NOW - MINUTE) for user in users[:click_count]]


@pytest.fixture
def make_home(server, clock):
    def make_home(**ranker):
        home = {"extends": "home", "exposure": "impressed", "ranker": ranker}
        return Engine(server.client, config={"surfaces": {"home": home}}, clock=clock)

    return make_home


def get_scores(engine, user=None):
    page = engine.feed(user, limit=100, peek=True)
    assert not page.degraded
    return {entry.id: entry.score for entry in page.entries}


@pytest.mark.parametrize("is_built", [False, True])
def test_high_rate_outranks_high_count(make_home, is_built):
    engine = make_home()
    engine.add_items([Item("overexposed", "ann", NOW - HOUR), Item("good", "bob", NOW - HOUR)])
    engine.record(make_trials("overexposed", 2000, 20) + make_trials("good", 20, 10))
    if is_built:
        engine.build()
    assert list(get_scores(engine, "reader")) == ["good", "overexposed"]
    assert list(get_scores(make_home(rates=0, exploration=0), "reader")) == ["overexposed", "good"]


def test_new_item_inherits_its_authors_rate(make_home):
    engine = make_home(exploration=0)
    engine.add_items(
        Item(f"{author}-{age}", author, NOW - HOUR) for author in ("good", "bad") for age in ("old", "new")
    )
    engine.record(make_trials("good-old", 100, 40) + make_trials("bad-old", 1000, 40))
    scores = get_scores(engine)
    assert scores["good-new"] > 3 * scores["bad-new"]


@pytest.mark.parametrize("field", ["tags", "author"])
def test_skipped_tag_or_author_ranks_lower_for_that_user_only(make_home, field):
    engine = make_home(exploration=0)
    groups = "skipped", "unseen"
    engine.add_items(
        Item(f"{group}{i}", created=NOW - HOUR, **{field: [group] if field == "tags" else group})
        for group in groups
        for i in range(41)
    )
    engine.record(event for group in groups for i in range(40) for event in make_trials(f"{group}{i}", 10, 5))
    engine.record(Event("reader", f"skipped{i}", "impression", NOW - MINUTE) for i in range(40))

    def get_score_ratio(user):
        scores = {entry.id: entry.score for entry in engine.rank(user, ["skipped40", "unseen40"]).entries}
        return scores["skipped40"] / scores["unseen40"]

    assert get_score_ratio("reader") < 0.8 * get_score_ratio("other")


def test_site_without_impressions_ranks_as_without_rates(make_home):
    engine = make_home()
    engine.add_items(Item(f"p{i}", f"author{i}", NOW - HOUR * i) for i in range(20))
    engine.record(Event(f"user{j}", f"p{i}", "like", NOW - MINUTE) for i in range(20) for j in range(i))
    assert get_scores(engine, "reader") == get_scores(make_home(rates=0, exploration=0), "reader")


def test_sampling_tries_uncertain_items_and_is_repeatable(make_home):
    engine = make_home()
    engine.add_items(Item(item, item, NOW - HOUR) for item in ("average", "poor", "untested"))
    engine.record(make_trials("average", 1000, 400) + make_trials("poor", 1000, 20))
    users = [f"reader{i}" for i in range(60)]
    scores = [get_scores(engine, user) for user in users]

    def get_spread(item):
        return max(by_item[item] for by_item in scores) / min(by_item[item] for by_item in scores)

    assert get_spread("untested") > 1.5 > 1.1 > get_spread("average")
    assert Counter(min(by_item, key=by_item.get) for by_item in scores) == {"poor": len(users)}
    other_engine = make_home()
    assert [get_scores(other_engine, user) for user in users[:5]] == scores[:5]


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(
    ("user", "item", "types"),
    [("bot", "bad", ["impression", "click"]), ("ann", "bad", ["impression", "click"]), ("bot", "good", ["impression"])],
)
def test_repeated_trials_of_one_user_do_not_reorder_items(make_home, is_built, user, item, types):
    engine = make_home(exploration=0)
    engine.add_items([Item("bad", "ann", NOW - HOUR), Item("good", "bob", NOW - HOUR)])
    engine.record(make_trials("bad", 100, 15) + make_trials("good", 100, 30))
    assert list(get_scores(engine, "reader")) == ["good", "bad"]
    for batch in range(4):  # newest first, so that each batch precedes the rows that were counted
        times = range(int(NOW) - 500 * (batch + 1), int(NOW) - 500 * batch, 5)
        engine.record(Event(user, item, event_type, time) for time in times for event_type in types)
    if is_built:
        engine.build()
    assert list(get_scores(engine, "reader")) == ["good", "bad"]


@pytest.mark.parametrize("is_built", [False, True])
def test_one_user_on_every_item_lifts_an_author_less_than_four_users_on_one(make_home, is_built):
    engine = make_home(exploration=0)
    authors = "promoted", "self-promoted", "liked", "untried"
    engine.add_items(Item(f"{author}{i}", author, NOW - HOUR - i) for author in authors for i in range(10))
    events = make_trials("other", 1000, 50) + make_trials("liked1", 4, 4)
    for user, author in (("fan", "promoted"), ("self-promoted", "self-promoted")):
        for i in range(1, 10):
            for time in range(int(NOW) - 50, int(NOW), 10):
                events += [Event(user, f"{author}{i}", name, time) for name in ("impression", "click")]
    engine.record(events)
    if is_built:
        engine.build()
    scores = get_scores(engine)
    assert scores["promoted0"] < scores["liked0"]
    assert scores["self-promoted0"] == pytest.approx(scores["untried0"], rel=0.05)


def test_counters_of_a_replica_are_reset_when_full():
    caps = FeedbackCaps(shard_count=1, max_pair_count=4)
    rows = np.array([[key, SERVED | TRIAL, 7] for key in [1] * 5 + list(range(2, 100)) + [1] * 5])
    is_trial = caps.cap_rows(rows, Catalogue([], range(0)))[:, 1] & TRIAL != 0
    assert is_trial[5:-5].all()
    assert is_trial[:5].tolist() == [True, True, True, False, False]
    assert is_trial[-5:].sum() < 5
