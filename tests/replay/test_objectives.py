import tomllib
from random import Random

import pytest

from feedloom import ConfigError, Engine, Event, InputError, Item, ingest
from feedloom.cli import main
from feedloom.config import load, promote_variant
from feedloom.config.bundle import ConfigBundle
from feedloom.config.variant_editing import add_variant
from feedloom.engine import compile_config
from feedloom.models.model_file import RankerModel, Tree
from feedloom.operations import read_log
from feedloom.replay import fit, fit_job, fitter, refit_surface
from feedloom.replay.impressions import ImpressionSampler
from feedloom.replay.timeline import Timeline
from tests.helpers import MINUTE, NOW
from tests.replay.logs import make_event, make_home_config

OBJECTIVES = {"click": 1, "like": 3, "dislike": -5}
# By quality: clickbait is clicked most and then disliked, and the best items are liked.
PROBABILITIES = {0.1: {"click": 0.9, "dislike": 0.7}, 0.5: {"click": 0.05}, 0.9: {"click": 0.4, "like": 0.8}}
QUALITIES = {f"p{index}": list(PROBABILITIES)[index % 3] for index in range(12)}
CONFIG = make_home_config(nominators={"fresh": {}}, ranker={"kind": "merged"})
PAGE_COUNT = 240
END_TIME = NOW + PAGE_COUNT * MINUTE
FAST_OPTIONS = {"trials": 1, "requests": 100, "new_nominators": False}


@pytest.fixture(autouse=True)
def accept_small_logs(monkeypatch):
    monkeypatch.setattr(fit_job, "MIN_TRAINING_REQUESTS", 30)
    monkeypatch.setattr(fit_job, "MIN_VALIDATION_REQUESTS", 10)
    monkeypatch.setattr(fitter, "_BUILD_COUNT", 4)


def read_synthetic_log(with_impressions=True):
    rng = Random(0)
    events = []
    for index in range(PAGE_COUNT):
        time = NOW + index * MINUTE
        for item in rng.sample(sorted(QUALITIES), 8):
            if with_impressions:
                events.append(make_event(f"u{index}", item, time, "impression"))
            for name, probability in PROBABILITIES[QUALITIES[item]].items():
                if rng.random() < probability:
                    events.append(make_event(f"u{index}", item, time + 5, name))
    items = [
        {"item": item, "author": item, "quality": quality, "created": NOW - 1000 - index}
        for index, (item, quality) in enumerate(QUALITIES.items())
    ]
    return ingest.read(events=events, items=items)


def get_page_qualities(engine, **options):
    return [QUALITIES[item] for item in engine.feed("reader", limit=12, peek=True, **options).ids]


@pytest.mark.parametrize("with_impressions", [True, False])
def test_weights_change_the_order_with_no_refit(server, with_impressions):
    with read_synthetic_log(with_impressions) as log:
        objectives = OBJECTIVES | {"share": 2}
        options = FAST_OPTIONS | {"requests": 100 if with_impressions else 400}  # a page has eight labels, an event one
        fitted = fit(log, CONFIG, objectives=objectives, redis=server.url, **options)
        bundle = fitted.create_bundle()
        assert bundle["surfaces"]["home"]["ranker"]["objectives"] == OBJECTIVES
        assert "The objective 'share' has too few training events" in fitted.report.notes[-1]
        weights = {"like": 0, "dislike": 0}
        bundle["surfaces"]["home"]["variants"] = {"all": {}, "clicks": {"ranker": {"objectives": weights}}}
        with Engine(server.url, config=bundle, clock=lambda: END_TIME) as engine:
            ingest.load(log, engine)
            engine.build()
            assert get_page_qualities(engine, variant="all") == [0.9] * 4 + [0.5] * 4 + [0.1] * 4
            assert get_page_qualities(engine, variant="clicks")[:4] == [0.1] * 4


def test_refit_deploys_one_winning_variant_and_leaves_an_edited_one(server):
    with read_synthetic_log() as log, Engine(server.url, clock=lambda: END_TIME) as engine:
        ingest.load(log, engine)
        engine.deploy(CONFIG)

        def run_refit():
            return refit_surface(engine, lambda: read_log(engine), redis=server.url, **FAST_OPTIONS)

        result = run_refit()
        assert result.version == engine.list_deployments()[0].version, result.message
        config = engine.get_deployed_config()
        variants = config["surfaces"]["home"]["variants"]
        assert {name: table["traffic"] for name, table in variants.items()} == {"control": 90, "refit": 10}
        assert get_page_qualities(engine, variant="refit")[:4] == [0.9] * 4
        assert get_page_qualities(engine, variant="control") == list(QUALITIES.values())

        result = run_refit()  # the same data cannot beat the deployed variant
        assert (result.version, "previous" in result.message) == (None, True)
        variants["refit"]["traffic"] = 50
        engine.deploy(config)
        assert "an experiment of yours" in run_refit().message

        engine.deploy(promote_variant(config, "home", "refit"))
        assert engine.feed("reader", peek=True).variant is None
        assert get_page_qualities(engine)[:4] == [0.9] * 4


def test_command_fits_from_redis_as_a_variant(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with read_synthetic_log() as log, Engine(server.url, clock=lambda: END_TIME) as engine:
        ingest.load(log, engine)
        engine.deploy(CONFIG)
    options = f"--redis {server.url} --simulation-redis {server.url} --requests 60 --trials 1 --no-new-nominators"
    arguments = "fit --from-redis --objective click=1,like=3,dislike=-5 --as-variant new --traffic 25"
    assert main([*arguments.split(), *options.split(), "--until", str(END_TIME)]) == 0
    assert "feedloom deploy" in capsys.readouterr().out
    home = tomllib.loads((tmp_path / "fitted/feed.toml").read_text(encoding="utf-8"))["surfaces"]["home"]
    assert (home["ranker"], home["variants"]["control"]) == ({"kind": "merged"}, {"traffic": 75})
    assert compile_config("fitted/feed.toml").surfaces["home"].get_variant("new").ranker.objectives == OBJECTIVES


def test_event_labels_its_latest_impression_within_the_window_and_before_the_cutoff():
    day = 86400
    impressions = [("a", 0), ("b", 1), ("a", 100), ("c", 101), ("d", 3 * day)]
    events = [("a", 110, "like"), ("c", 110, "dislike"), ("b", 2 * day, "like"), ("d", 3 * day + 20, "like")]
    rows = [make_event("u", item, NOW + time, "impression") for item, time in impressions]
    rows += [make_event("u", item, NOW + time, name) for item, time, name in [("z", -1, "view"), *events]]
    with ingest.read(events=rows) as log:
        sampler = ImpressionSampler(Timeline(log), load(), OBJECTIVES, NOW + 3 * day + 10, is_logged=True)
    requests = sampler.sample_requests(0, 5, 10)
    assert [request.labels for request in requests] == [
        {"a": set(), "b": set()},
        {"a": {"like"}, "c": {"dislike"}},
        {"d": set()},
    ]
    assert sampler.sample_engaged_requests(0, 5, 10) == [requests[1]]
    assert requests[1].relevant_items == ["a"]


def test_log_from_redis_has_the_impressions_of_one_surface(client):
    surface = {"nominators": {"fresh": {}}}
    config = {"surfaces": {"home": surface, "other": surface, "scroll": surface | {"exposure": "impressed"}}}
    with Engine(client, config=config, clock=lambda: NOW) as engine:
        engine.add_items(
            [Item("007", "ann", NOW - 9, tags=["a|b"], attributes={"price": 2.5}), Item("b", "cy", NOW - 5)]
        )
        engine.feed("bob")
        engine.feed("dee", "other")
        engine.feed("eve", "scroll")
        engine.record([Event("bob", "b", "rating", NOW, 4), Event("eve", "b", "like"), Event("eve", "b", "impression")])
        for name, expected in {"home": [("bob", "007"), ("bob", "b")], "scroll": [("eve", "b")]}.items():
            with read_log(engine, name) as log:
                events = list(log.events())
                assert [(event.user, event.item) for event in events if event.type == "impression"] == expected
                assert [event.value for event in events if event.type == "rating"] == [4]
                item = next(log.items())
                assert (item.id, item.tags, item.attributes) == ("007", ["a|b"], {"price": 2.5})


def test_new_variant_takes_traffic_only_from_the_control():
    variants = {"a": {"traffic": 3}, "b": {"traffic": 1}}
    added = add_variant(variants, "new", {}, 25)
    assert added == {"a": {"traffic": 2}, "b": {"traffic": 1}, "new": {"traffic": 1}}
    assert add_variant(added, "new", {}, 50) == {"a": {"traffic": 1}, "b": {"traffic": 1}, "new": {"traffic": 2}}
    with pytest.raises(InputError, match="leave 75%"):
        add_variant(variants, "new", {}, 80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objectives": {"clik": 1}}, "'clik' is not an event type.*click"),
        ({"objectives": {"dislike": -1}}, "one positive weight"),
        ({"objectives": {"like": float("nan")}}, "must be between"),
        ({"traffic": 101}, "between 0 and 100"),
        ({"as_variant": "../x"}, "as_variant must have"),
        ({"as_variant": "control"}, "control variant"),
    ],
)
def test_invalid_options_are_rejected(log, options, message):
    with pytest.raises(InputError, match=message):
        fit(log, **options)


@pytest.mark.parametrize(("weights", "message"), [({}, "non-zero weight"), ({"liek": 1}, "no objective 'liek'")])
def test_weights_must_name_objectives_of_the_model(weights, message):
    objectives = {"like": [Tree(splits=[], leaves=[0.0])]}
    model = RankerModel(sources=[], custom=[], features=[], trees=[], objectives=objectives)
    table = make_home_config(extends="home", ranker={"kind": "learned", "model": "m", "objectives": weights})
    with pytest.raises(ConfigError, match=message):
        compile_config(ConfigBundle(table, {"m": model.model_dump_json().encode()}))


def test_log_from_redis_omits_suspended_users(server):
    with Engine(server.url, clock=lambda: NOW) as engine:
        engine.add_items([Item("a", "ann", NOW - 9)])
        engine.record([Event("bob", "a", "like"), Event("bot", "a", "like"), Event("viewer", "a", "impression")])
        engine.follow("bot", "ann")
        for user in ("bot", "viewer"):
            engine.suspend_user(user)
        with read_log(engine) as log:
            assert [event.user for event in log.events()] == ["bob"]
            assert log.count("follows") == 0


def test_promoted_surface_has_the_settings_that_its_variant_had():
    variants = {"control": {}, "tuned": {"ranker": {"kind": "blend", "merged": 2.0}}}
    config = {"surfaces": {"home": {"extends": "home", "ranker": {"kind": "merged"}, "variants": variants}}}
    expected = load(config).surfaces["home"].variants["tuned"].ranker
    assert load(promote_variant(config, "home", "tuned")).surfaces["home"].ranker == expected
