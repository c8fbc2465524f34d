"""`fit`, replay and the learned blend, on a log in which only content predicts a user's next item."""

from random import Random

import numpy as np
import pytest

from feedloom import Engine, ingest
from feedloom.builder.blend_artifact import BLENDS
from feedloom.ranking.blend_summary import BlendSummary
from feedloom.replay import fit, fit_job, fitter, replay
from tests.helpers import DAY, MINUTE, NOW
from tests.replay.logs import make_event, make_home_config

TOPIC_COUNT = 30
EVENT_COUNT = 1200
NOMINATORS = {"title": "text_similarity", "embedding": "embedding_similarity"}  # by the field that they read
each_field = pytest.mark.parametrize("field", NOMINATORS)


def read_topic_log(field):
    """User n likes items of topic n, which only `field` states. Each item gets at most one event."""
    rng = Random(0)
    topics = [index % TOPIC_COUNT for index in range(EVENT_COUNT + 10 * TOPIC_COUNT)]
    vectors = np.eye(TOPIC_COUNT)[topics] + np.random.default_rng(0).normal(0, 0.1, (len(topics), TOPIC_COUNT))
    values = vectors if field == "embedding" else [f"topic{topic} item{index}" for index, topic in enumerate(topics)]
    items = [
        {"item": f"p{index}", "created": NOW - DAY - rng.randrange(DAY), field: value}
        for index, value in enumerate(values)
    ]
    events = [make_event(f"u{topics[i]}", f"p{i}", NOW + i * MINUTE, "like") for i in range(EVENT_COUNT)]
    return ingest.read(items=items, events=events)


@each_field
def test_fit_adds_the_content_nominator_and_splits_on_its_features(server, monkeypatch, field):
    monkeypatch.setattr(fit_job, "MIN_TRAINING_REQUESTS", 30)
    monkeypatch.setattr(fitter, "_BUILD_COUNT", 4)
    monkeypatch.setattr(fitter, "_select_variant", lambda *_: fit_job.LEARNED)  # so that the result has the model
    with read_topic_log(field) as log:
        fitted = fit(log, make_home_config(nominators={"fresh": {}}), trials=1, requests=80, redis=server.url)
    assert fitted.config["surfaces"]["home"]["nominators"].keys() & NOMINATORS.values() == {NOMINATORS[field]}
    features = fitted.models["home.ranker.json"].list_split_features()
    groups = {name.partition("_")[0] for name in features if name.endswith(("_mean", "_max", "_last"))}
    assert groups & {"text", "embedding"} == {NOMINATORS[field].partition("_")[0]}
    given, *_, learned = fitted.report.results
    assert learned.ndcg > given.ndcg + 0.1


@each_field
def test_learned_blend_weighs_the_content_nominator_highest(server, field):
    with read_topic_log(field) as log, Engine(server.url, clock=lambda: NOW + EVENT_COUNT * MINUTE) as engine:
        ingest.load(log, engine)
        engine.build()
        page = engine.feed("u3", limit=5)
        (model,) = engine.service.runtime.replica.view.artifacts[BLENDS]
    assert next(iter(BlendSummary.from_model(model).sources)) == NOMINATORS[field]
    assert [int(item_id[1:]) % TOPIC_COUNT for item_id in page.ids] == [3] * 5


@pytest.mark.parametrize(("field", "expected"), [("title", [None, "embeddings"]), ("embedding", ["text", None])])
def test_replay_names_the_content_that_the_log_lacks(server, field, expected):
    config = make_home_config(nominators={name: {} for name in NOMINATORS.values()})
    with read_topic_log(field) as log:
        report = replay(log, [config], requests=3, builds=1, baselines=False, redis=server.url)
    assert [nominator.missing_input for nominator in report.results[0].nominators] == expected
