import pytest

from feedloom.replay import replay
from tests.helpers import NOW
from tests.replay.logs import make_event, make_home_config, replay_records

NOMINATORS = {"fresh": {"limit": 15}, "trending": {"limit": 15}, "item_similarity": {"limit": 15}}


def test_ablation_loss_matches_a_replay_without_the_nominator(log, server):
    configs = [
        make_home_config(nominators={name: table for name, table in NOMINATORS.items() if name != removed})
        for removed in ("", *NOMINATORS)
    ]
    full, *ablated = replay(log, configs, requests=60, builds=1, baselines=False, redis=server.url).results
    assert [nominator.loss for nominator in full.nominators] == pytest.approx(
        [full.ndcg - other.ndcg for other in ablated]
    )
    assert any(nominator.loss for nominator in full.nominators)
    assert sum(nominator.share for nominator in full.nominators) == pytest.approx(1)
    assert full.funnel["served"] == round(60 * full.hit_rate)


def test_funnel_counts_each_relevant_item_at_its_last_stage():
    authors = {"a": "ann", "b": "ann", "c": "cy", "d": "dee", "e": "eve", "f": "flo", "old": "gus"}
    items = [
        {"item": item, "author": author, "created": NOW - 1 - n} for n, (item, author) in enumerate(authors.items())
    ]
    items[-1]["created"] = NOW - 1000
    events = [make_event(f"u{item}", item, NOW + n) for n, item in enumerate(authors)]
    settings = {"candidates": 4, "max_age": 500, "rerank": {"max_per_author": 1}, "ranker": {"kind": "merged"}}
    config = make_home_config(nominators={"fresh": {"limit": 5}, "first": {"kind": "fresh", "limit": 1}}, **settings)
    result = replay_records({"items": items, "events": events}, config, start=NOW, limit=2).results[0]
    dropped = {"eligibility": 1, "exposure": 0, "nomination": 1, "merge": 1, "ranking": 1, "rerank": 1}
    assert result.funnel == dropped | {"served": 2}
    actual = [
        (nominator.name, nominator.recall, nominator.unique_hits, nominator.overlap) for nominator in result.nominators
    ]
    assert actual == [("fresh", 5 / 7, 1, 1 / 5), ("first", 1 / 7, 0, 1)]
