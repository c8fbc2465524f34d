"""What a build learns, when it keeps the previous blend, and how stated weights combine with it."""

from dataclasses import replace

import numpy as np
import pytest

from feedloom import Engine, Event, Item
from feedloom.builder import training_requests
from feedloom.builder.blend_artifact import BLENDS
from feedloom.engine import blend_fitting, blend_training
from feedloom.operations import examine
from feedloom.ranking.blend_summary import BlendSummary
from tests.generated_logs import generate_dense_log, generate_sparse_log
from tests.helpers import DAY, HOUR, NOW, make_items, make_like_events

ITEMS, EVENTS = generate_dense_log(12_000)
FIRST_COUNT = 11_000  # the events before the first build


@pytest.fixture
def client(server):
    return server.client


def get_models(engine):
    engine.warm()
    return engine.service.runtime.replica.view.artifacts[BLENDS]


def build_first(engine, clock, events=EVENTS):
    clock.now = EVENTS[FIRST_COUNT - 1].time
    engine.add_items(ITEMS)
    engine.record(events[:FIRST_COUNT])
    engine.build()
    return get_models(engine)


def build_second(engine, clock):
    clock.now = NOW
    engine.record(EVENTS[FIRST_COUNT:])
    engine.build()
    return get_models(engine)


def extend_home(**table):
    return {"surfaces": {"home": {"extends": "home", **table}}}


def test_result_depends_on_neither_the_order_of_writes_nor_the_stated_weights(make_engine, clock):
    (model,) = build_first(make_engine(), clock)
    config = extend_home(nominators={"trending": {"weight": 9}}, ranker={"freshness": 0})
    engine = make_engine(config, namespace="other")
    assert build_first(engine, clock, EVENTS[:FIRST_COUNT][::-1]) == [model]
    assert model.validation_loss < model.previous_loss
    engine.build()
    assert get_models(engine) == [model]


def test_later_build_uses_the_previous_generation_and_adds_to_the_model(make_engine, clock, monkeypatch):
    engine = make_engine()
    (first,) = build_first(engine, clock)
    replayed_times = []
    replay_requests = blend_training.replay_requests

    def record_replay(writer, inputs, artifacts, surface, half_life, events):
        assert artifacts["i"] is inputs.view.artifacts["i"]
        replayed_times.extend(inputs.dataset.event_times[events])
        return replay_requests(writer, inputs, artifacts, surface, half_life, events)

    monkeypatch.setattr(blend_training, "replay_requests", record_replay)
    (second,) = build_second(engine, clock)
    assert min(replayed_times) > first.trained_until
    assert second.trained_until == NOW
    assert second.previous_loss < first.previous_loss


def test_previous_coefficients_stay_if_the_update_validates_worse(make_engine, clock, monkeypatch):
    engine = make_engine()
    (first,) = build_first(engine, clock)
    fit_softmax = blend_fitting.fit_softmax
    monkeypatch.setattr(blend_fitting, "fit_softmax", lambda *args: fit_softmax(*args)._replace(validation_loss=99.0))
    (second,) = build_second(engine, clock)
    assert second.coefficients == first.coefficients
    assert "discarded" in BlendSummary.from_model(second).format_message()


def test_no_replayed_request_sees_its_own_event(make_engine, clock, monkeypatch):
    """Each item gets one event, so its popularity must be 0 in the request for that event."""
    replayed = []
    monkeypatch.setattr(blend_training, "fit_blend", lambda *args: replayed.extend(args[3]))
    engine = make_engine()
    items = make_items(2000, created=lambda n: NOW - (n + 1) * HOUR)
    engine.add_items(items)
    engine.record(Event(f"u{n % 100}", item.id, "like", item.created + 60) for n, item in enumerate(items))
    engine.build()
    rows = [i for i, factor in enumerate(blend_fitting.FACTORS) if "popularity" in factor.name]
    assert len(replayed) >= training_requests.MIN_REQUESTS
    for request in replayed:
        ranks = request.candidates.ranks[0]
        assert [request.candidates.sources[index] for index in np.flatnonzero(ranks >= 0)] == ["fresh"]
        assert request.factors[rows].any()
        assert not request.factors[rows, 0].any()


def test_request_count_is_capped(make_engine, clock, monkeypatch):
    monkeypatch.setattr(training_requests, "MAX_REQUESTS", 45)
    engine = make_engine()
    items, events = generate_sparse_log(12_000)
    engine.add_items(items)
    engine.record(events)
    counts = []
    select_requests = blend_training.select_requests
    monkeypatch.setattr(
        blend_training, "select_requests", lambda *args: counts.append(args[2]) or select_requests(*args)
    )
    engine.build()
    assert set(counts) == {45}


def test_import_of_older_events_restarts_training(make_engine, clock):
    engine = make_engine()
    (first,) = build_first(engine, clock)
    engine.record(replace(event, user=f"old-{event.user}", time=event.time - HOUR) for event in EVENTS[:FIRST_COUNT])
    engine.build()
    (second,) = get_models(engine)
    assert second.event_count > 1.9 * first.event_count


def test_builder_without_a_configuration_trains_the_blend_of_the_application(make_engine, clock):
    engine = make_engine(extend_home(nominators={"weekly": {"kind": "trending", "half_life": "7d"}}))
    build_first(engine, clock)
    build_second(make_engine(), clock)
    (model,) = get_models(engine)
    assert model.trained_until == NOW
    assert "weekly" in model.score_scales


def test_surface_that_no_build_has_seen_uses_the_most_similar_blend(make_engine, clock):
    engine = make_engine()
    build_first(engine, clock)
    extended = make_engine(extend_home(nominators={"best_sellers": {}}))
    assert extended.feed("u1", peek=True).entries == engine.feed("u1", peek=True).entries


@pytest.mark.parametrize("source", ["fresh", "trending", "item_similarity"])
def test_stated_weight_multiplies_the_learned_blend(make_engine, clock, source):
    engine = make_engine()
    build_first(engine, clock)
    pages = [engine.feed("u1", limit=50, peek=True, weights={source: weight}) for weight in (0, 0.1, 1, 10, 1000)]
    counts = [sum(source in entry.sources for entry in page.entries) for page in pages]
    assert counts == sorted(counts)
    assert counts[0] == 0
    assert counts[-1] >= 45


def test_doctor_reports_the_learned_values(server, clock):
    with Engine(server.url, clock=clock) as engine:
        engine.build()
        assert [finding.level for finding in examine(engine).findings if "too few" in finding.message] == ["ok"]
        (model,) = build_first(engine, clock)
        (message,) = [finding.message for finding in examine(engine).findings if finding.check == "blend"]
    assert f"from {model.request_count} requests" in message
    assert f"item_similarity {BlendSummary.from_model(model).sources['item_similarity']:+.2f}" in message


@pytest.mark.parametrize("is_trained", [False, True])
def test_disliked_item_ranks_below_an_older_unvoted_one(make_engine, clock, is_trained):
    engine = make_engine()
    if is_trained:
        build_first(engine, clock)
    engine.add_items([Item("disliked", created=clock.now - HOUR), Item("unvoted", created=clock.now - HOUR - 60)])
    engine.record([Event("critic", "disliked", "dislike")])
    assert engine.rank(None, ["disliked", "unvoted"]).ids == ["unvoted", "disliked"]


def test_fixed_blend_prefers_the_topic_of_the_history(make_engine):
    engine = make_engine()
    for topic in "abcdef":
        engine.add_items(make_items(40, prefix=topic, tags=[topic], created=NOW - DAY))
        for user in range(5):
            engine.record(make_like_events(f"{topic}-fan{user}", *(f"{topic}{n}" for n in range(user, 40, 3))))
    engine.record(make_like_events("ann", "c0", "c1", "c2"))
    engine.build()
    assert get_models(engine) == []
    assert sum(item_id.startswith("c") for item_id in engine.feed("ann").ids) >= 10
