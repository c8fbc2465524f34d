"""Attribution, and the reports that rest on it."""

import random
from collections import Counter, defaultdict

import pytest

from feedloom import ConfigError, Engine, Event, InputError, Item
from tests.helpers import NOW

DAY = 86400
VARIANTS = {"control": {}, "new": {}}


@pytest.fixture
def make_site(make_engine, clock):
    def make_site(config=None, **home):
        engine = make_engine(config, **{"nominators": {"fresh": {}}, "ranker": {"kind": "newest"}} | home)
        engine.add_items(Item(f"i{i}", created=NOW - i) for i in range(12))
        return engine

    return make_site


def test_ctr_is_the_fraction_of_served_items_with_a_positive_event(make_site, clock):
    engine = make_site()
    for user in ("ann", "bob"):
        engine.feed(user, limit=4, request_id="r")
        engine.feed(user, limit=4, request_id="r")
        engine.feed(user, peek=True)
    engine.feed(None)
    events = [("i0", "click"), ("i0", "like"), ("i1", "dislike"), ("i9", "click")]  # i9 was not served
    for _ in range(2):
        engine.record(Event("ann", item, name, clock.now + 5) for item, name in events)
    report = engine.get_report()
    row = report.rows[None]
    assert (row.user_count, row.served_count, row.impression_count, row.ctr) == (2, 8, 0, 1 / 8)
    assert row.event_counts == {"click": 1, "dislike": 1, "like": 1}
    assert row.event_rates == {"click": 1 / 8, "dislike": 1 / 8, "like": 1 / 8}
    assert row.ctr_interval[0] < row.ctr < row.ctr_interval[1]
    assert (report.denominator, report.warnings) == ("served", [])
    assert {group: row.ctr for group, row in engine.get_report(by="position").rows.items()} == {
        1: 0.5,
        2: 0,
        3: 0,
        4: 0,
    }
    engine.undo([Event("ann", "i0", "click"), Event("ann", "i0", "like")])
    assert engine.get_report().rows[None].ctr == 0


def test_sources_include_pins_and_fallbacks(make_site):
    engine = make_site(nominators={"trending": {}}, fallback=["fresh"], ranker={})
    engine.record([Event("cy", "i5", "like")])
    assert engine.feed("ann", limit=4, pins={"i7": 3}).ids == ["i5", "i0", "i7", "i1"]
    engine.record([Event("ann", "i7", "click"), Event("ann", "i1", "click")])
    rows = engine.get_report(by="source").rows
    assert {name: (row.served_count, row.ctr) for name, row in rows.items()} == {
        "fresh": (2, 0.5),
        "pinned": (1, 1),
        "trending": (1, 0),
    }


@pytest.mark.parametrize(("delay", "count"), [(-1, 0), (-0.5, 1), (0, 1), (3600, 1), (3600.001, 0)])
def test_events_are_attributed_within_the_window(make_site, clock, delay, count):
    engine = make_site({"attribution": {"window": "1h"}})
    engine.feed("ann", limit=1)
    engine.record([Event("ann", "i0", "click", clock.now + delay), Event("bob", "i0", "click", clock.now)])
    assert sum(engine.get_report().rows[None].event_counts.values()) == count


def test_reports_equal_a_brute_force_join_for_any_delivery_order(client, clock):
    rng = random.Random(0)
    surface = {"nominators": {"fresh": {}}, "repeats": True, "exposure": "off", "variants": VARIANTS}
    config = {"attribution": {"window": 50}, "surfaces": {"home": surface, "other": surface}}
    engine = Engine(client, config=config, clock=clock)
    engine.add_items(Item(i, created=NOW - i) for i in range(8))
    served = []  # (user, item, time, surface, variant, position), in the order of serving
    events = set()
    for _ in range(150):
        clock.now += rng.choice([0, 2, 4])
        user = str(rng.randrange(10))
        page = engine.feed(user, rng.choice(["home", "other"]), limit=3, exclude=rng.sample(range(8), 4))
        served += [(user, item, clock.now, page.surface, page.variant, i) for i, item in enumerate(page.ids, 1)]
        for name in ("impression", "impression", "click", "like")[: rng.randrange(5)]:
            events.add((user, rng.choice(page.ids), name, clock.now + 2 * rng.randrange(35)))
    events = sorted(event for event in events if event[2] != "like")
    deliveries = rng.sample(events * 2, 2 * len(events))
    for start in range(0, len(deliveries), 100):
        engine.record(Event(*event) for event in deliveries[start : start + 100])
    attributed = defaultdict(Counter)
    for user, item, name, time in events:
        if matches := [i for i, row in enumerate(served) if row[:2] == (user, item) and 0 <= time - row[2] <= 50]:
            attributed[matches[-1]][name] += 1
    start, end = NOW + 60, NOW + 240
    for by, column in (("variant", 4), ("position", 5)):
        groups = defaultdict(list)
        for i, row in enumerate(served):
            if row[3] == "home" and start <= row[2] < end:
                groups[row[column]].append(i)
        rows = engine.get_report("home", by, start, end).rows
        assert rows.keys() == groups.keys()
        for group, indices in groups.items():
            totals = sum((attributed[i] for i in indices), Counter())
            engaged_count = sum(bool(attributed[i]["impression"] and attributed[i]["click"]) for i in indices)
            row = rows[group]
            assert (row.user_count, row.served_count) == (len({served[i][0] for i in indices}), len(indices))
            assert (row.impression_count, row.event_counts) == (totals["impression"], {"click": totals["click"]})
            assert row.ctr == engaged_count / totals["impression"]


def serve_users(engine, users, is_clicked=lambda user, page: False):
    pages = {user: engine.feed(user, limit=2) for user in users}
    engine.record(Event(user, page.ids[0], "click") for user, page in pages.items() if is_clicked(user, page))
    return {user: page.variant for user, page in pages.items()}


def test_a_real_difference_is_significant(make_site):
    engine = make_site(variants=VARIANTS | {"same": {}})
    serve_users(engine, range(90), lambda user, page: page.variant == "new" or user % 4 == 0)
    report = engine.get_report()
    control, new, same = report.rows.values()
    assert (report.control, control.ctr_comparison, report.has_sample_ratio_mismatch) == ("control", None, False)
    assert new.ctr_comparison.is_significant and not same.ctr_comparison.is_significant
    assert new.ctr_comparison.difference == new.ctr - control.ctr
    assert 0 < new.ctr_comparison.difference_interval[0] < new.ctr_comparison.difference
    assert new.event_comparisons == {"click": new.ctr_comparison}


def test_missing_users_cause_a_sample_ratio_warning_and_a_ramp_does_not(make_site, clock):
    engine = make_site(variants={"control": {"traffic": 95}, "new": {"traffic": 5}})
    serve_users(engine, range(60))
    clock.now += 10
    engine = make_site(variants=VARIANTS)
    serve_users(engine, range(60, 80))
    report = engine.get_report()
    assert not report.has_sample_ratio_mismatch
    assert ["split changed" in warning for warning in report.warnings] == [True]
    serve_users(engine, [user for user in range(80, 180) if engine.feed(user, peek=True).variant == "control"])
    report = engine.get_report(start=clock.now)
    assert report.has_sample_ratio_mismatch
    assert ["Sample ratio mismatch" in warning for warning in report.warnings] == [True]


def test_a_new_experiment_draws_new_users_and_has_its_own_report(make_site, clock):
    first = serve_users(make_site(variants=VARIANTS, experiment="one"), range(40), lambda *_: True)
    clock.now += 10
    engine = make_site(variants=VARIANTS, experiment="two")
    second = serve_users(engine, range(40))
    assert 10 < sum(first[user] != second[user] for user in first) < 30
    for name, variants, ctr in ((None, second, 0), ("one", first, 0.5)):
        report = engine.get_report(experiment=name)
        assert report.experiment == (name or "two")
        assert {group: row.user_count for group, row in report.rows.items()} == Counter(variants.values())
        assert {row.ctr for row in report.rows.values()} == {ctr}
    with pytest.raises(ConfigError, match=r"variants\.new\.experiment: all variants share one"):
        make_site(variants={"new": {"experiment": "three"}})


def test_a_forced_variant_is_served_but_not_reported(make_site, clock):
    engine = make_site(exposure="off", variants={"control": {}, "draft": {"traffic": 0, "max_age": 0.5}})
    engine.feed("ann", limit=2)
    clock.now += 0.25
    page = engine.feed("ann", variant="draft")
    assert (page.variant, page.ids, page.is_variant_forced) == ("draft", ["i0"], True)
    assert engine.why("ann", "i1", variant="draft").position is None
    engine.record([Event("ann", "i0", "click")])
    assert {group: (row.served_count, row.ctr) for group, row in engine.get_report().rows.items()} == {
        "control": (2, 0)
    }
    with pytest.raises(InputError, match=r"no variant 'daft'.*draft"):
        engine.feed("ann", variant="daft")


def test_config_version_identifies_the_effective_configuration(make_site):
    page = make_site().feed("ann", request_id="r")
    assert make_site(candidates=500).feed("bob", weights={"fresh": 2}).config_version == page.config_version
    changed = make_site(candidates=501)
    assert changed.feed("cy").config_version not in (None, page.config_version)
    assert changed.feed("ann", request_id="r").config_version == page.config_version


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"surface": "hom"}, "there is no surface 'hom'.*home"),
        ({"by": "author"}, "by must be 'variant', 'source' or 'position', not 'author'"),
        ({"start": "monday"}, "start must be Unix seconds"),
        ({"start": 2, "end": 1}, r"start \(2\) is after end \(1\)"),
        ({"experiment": ""}, "experiment is empty"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with Engine("memory://") as engine, pytest.raises(InputError, match=message):
        engine.get_report(**arguments)
