"""A replay has no data leakage, is deterministic and deletes its keys."""

import json
from random import Random

import pytest

from feedloom import Engine, Event, InputError, Item, ingest
from feedloom.plugins import Filter, register
from feedloom.replay import fit, replay
from tests.helpers import DAY, MINUTE, NOW
from tests.replay.logs import NEWEST_CONFIG, make_basket_records, make_event, make_home_config, replay_records

ALL_NOMINATORS = make_home_config(extends="home", nominators={"next_item": {}, "gravity": {}, "friends": {}})


def test_pages_match_an_engine_with_only_earlier_records(records, log, server):
    report = replay(log, requests=12, builds=1, baselines=False, redis=server.url)
    now = 0.0
    with Engine(server.url, clock=lambda: now) as engine:

        def load_past_records():
            engine.add_items(
                Item(
                    id=row["item"],
                    author=row["author"],
                    created=row["created"],
                    lat=row["lat"],
                    lon=row["lon"],
                    tags=[row["tags"]],
                )
                for row in records["items"]
                if row["created"] < now
            )
            engine.follow_many((row["user"], row["author"]) for row in records["follows"] if row["time"] < now)
            engine.record(Event(**row) for row in records["events"] if row["time"] < now)

        now = records["events"][1200]["time"]
        load_past_records()
        engine.build()
        for request, page in zip(report.evaluation_requests, report.results[0].pages, strict=True):
            now = request.position.time
            load_past_records()
            assert engine.feed(request.user, limit=10, location=request.location, peek=True).ids == page


@pytest.mark.parametrize("mode", ["ranking", "session"])
def test_later_records_change_no_earlier_page(records, server, mode):
    start = NOW + 1400 * MINUTE
    end = NOW + 1450 * MINUTE
    past = {kind: [row for row in rows if row.get("time", row.get("created")) < end] for kind, rows in records.items()}
    burst = [make_event(f"u{n}", "p270", end + n) for n in range(60)]
    longer = records | {"events": records["events"] + burst}
    short, long = (
        replay_records(data, ALL_NOMINATORS, start=start, mode=mode, redis=server.url) for data in (past, longer)
    )
    assert 10 < short.requests < long.requests
    pages = {
        (request.position, request.user): page
        for request, page in zip(long.evaluation_requests, long.results[0].pages, strict=True)
    }
    assert [pages[request.position, request.user] for request in short.evaluation_requests] == short.results[0].pages


def test_target_and_later_events_with_the_same_timestamp_do_not_leak():
    items = [{"item": name, "created": NOW} for name in "ab"]
    events = [make_event("x", "a", NOW + 1), *(make_event(f"u{n}", "b", NOW + 9) for n in range(3))]
    trending = make_home_config(nominators={"trending": {}}, ranker={"kind": "merged"})
    report = replay_records({"items": items, "events": events}, trending, start=NOW + 9)
    assert report.results[0].pages[0] == ["a"]


def test_report_is_independent_of_row_order_and_backend(records, report, server):
    shuffled = {kind: Random(1).sample(rows, len(rows)) for kind, rows in records.items()}
    assert replay_records(shuffled, requests=80, builds=2, baselines=True, redis=server.url) == report


def test_equal_seeds_give_equal_results_and_others_do_not(server):
    first, again, other = (
        replay_records(make_basket_records(), surface="cart", seed=seed, redis=server.url) for seed in (1, 1, 2)
    )
    assert first == again
    assert first.evaluation_requests != other.evaluation_requests


def test_live_data_is_isolated_and_temporary_keys_are_deleted(log, server):
    with Engine(server.url) as live:
        live.add_items([Item("live", created=NOW + 1300 * MINUTE)])
    before = {key: server.client.dump(key) for key in server.client.scan_iter()}

    def interrupt(stage, done, total):
        if done == 3:
            assert server.client.dbsize() > len(before)
            raise KeyboardInterrupt

    report = replay(log, NEWEST_CONFIG, requests=20, builds=1, redis=server.url)
    with pytest.raises(KeyboardInterrupt):
        replay(log, requests=20, redis=server.client, progress=interrupt)
    assert not any("live" in page for page in report.results[0].pages)
    assert {key: server.client.dump(key) for key in server.client.scan_iter()} == before


def test_only_predictable_positive_events_are_targets():
    items = [{"item": name, "created": NOW, "author": "ann"} for name in "abcde"] + [
        {"item": "z", "created": NOW + DAY}
    ]
    event_specs = [
        "bob a view",
        "bob a like",
        "bob b dislike",
        "bob c impression",
        "ann d like",
        "bob z like",
        "bob e like",
    ]
    events = [make_event(*spec.split()[:2], NOW + 1 + n, spec.split()[2]) for n, spec in enumerate(event_specs)]

    def list_relevant_items(**options):
        return [
            request.relevant_items
            for request in replay_records(
                {"items": items, "events": events}, NEWEST_CONFIG, start=NOW, **options
            ).evaluation_requests
        ]

    assert list_relevant_items() == [["a"], ["e"]]
    assert list_relevant_items(targets=["like"]) == [["e"]]
    assert list_relevant_items(until=NOW + 2) == [["a"]]
    with pytest.raises(InputError, match="'dislike' is not an event type that shows interest"):
        list_relevant_items(targets=["dislike"])


def test_only_different_configurations_differ_significantly(log, server):
    tags = {"similarity": {"items": {"tags": {"weight": 1.0}}}} | make_home_config(
        extends="home", ranker={"merged": 2.0}
    )
    oldest = make_home_config(nominators={"trending": {"half_life": "1000d"}}, ranker={"kind": "merged"})
    report = replay(log, [tags, tags, oldest], names=["a", "b", "c"], requests=100, baselines=False, redis=server.url)
    same, better, _ = report.comparisons
    assert (same.against, same.difference, same.interval, same.real) == ("b", 0, (0, 0), False)
    assert better.real and 0 < better.interval[0] < better.difference < better.interval[1]


def test_report_has_baselines_and_user_segments(report):
    assert [(result.name, result.baseline) for result in report.results] == [
        ("built-in", False),
        ("trending", True),
        ("newest", True),
    ]
    result = report.results[0]
    segments = [segment for segment in (result.new_users, result.returning_users) if segment]
    assert sum(segment.requests for segment in segments) == report.requests == 80
    assert sum(segment.requests * segment.ndcg for segment in segments) == pytest.approx(80 * result.ndcg)
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["results"][0]["ndcg"] == result.ndcg


def test_undated_records_are_reported(records, report):
    follows = [{"user": "u1", "author": "u2"}]
    undated = replay_records(records | {"follows": follows}, NEWEST_CONFIG, requests=1)
    assert (report.undated, undated.undated) == ({}, {"follows": 1})
    assert "1 follows have no time" in undated.notes[0]


@pytest.mark.parametrize(("surface", "dated"), [("cart", True), ("related", True), ("cart", False)])
def test_baskets_are_evaluated_by_leave_one_out(surface, dated, server):
    report = replay_records(
        make_basket_records(dated=dated), surface=surface, limit=3, baselines=True, redis=server.url
    )
    result, best_sellers = report.results
    assert (report.mode, report.requests, bool(report.undated)) == ("basket", 60, not dated)
    assert all(request.relevant_items[0] not in request.context_items for request in report.evaluation_requests)
    assert {len(request.context_items) for request in report.evaluation_requests} == (
        {1} if surface == "related" else {1, 2}
    )
    assert result.hit_rate > 0.95 > 0.3 > best_sellers.hit_rate


def test_tested_basket_does_not_leak():
    rows = [{"basket": f"b{n}", "item": f"{side}{n}", "time": NOW + n} for n in range(20) for side in "lr"]
    assert replay_records({"baskets": rows}, surface="cart").results[0].hit_rate == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surface": "hom"}, "there is no surface 'hom'"),
        ({"limit": 0}, "limit: should be greater than or equal to 1"),
        ({"mode": "basket"}, "this test needs baskets"),
        ({"start": NOW + 9 * DAY}, "the test window contains no event of interest"),
        ({"until": NOW - DAY}, r"the log runs from \d{4}"),
        ({"names": ["a", "b"]}, "one name for each"),
    ],
)
def test_invalid_options_are_rejected(log, options, message):
    with pytest.raises(InputError, match=message):
        replay(log, **options)


def test_events_need_times():
    with ingest.read(events=[{"user": "a", "item": "b"}]) as log, pytest.raises(InputError, match="no times"):
        replay(log)


def test_catalogue_may_start_inside_the_test_window():
    late = {"items": [{"item": "s1-1", "author": "ann", "created": NOW + 280 * MINUTE}]}
    result = replay_records(make_basket_records() | late, surface="cart", requests=20).results[0]
    assert result.hit_rate > 0 and 0 < result.coverage <= 1


@pytest.mark.parametrize("call", [replay, fit])
def test_log_with_only_impressions_is_rejected(call):
    impressions = [make_event("ann", "p0", NOW + n, "impression") for n in range(5)]
    with ingest.read(events=impressions) as log, pytest.raises(InputError, match="only impressions"):
        call(log)


@register("even_posts")
class EvenPosts(Filter):
    inline = True

    def keep(self, context, candidates):
        return [int(context.catalogue.item(row).id[1:]) % 2 == 0 for row in candidates.rows]


def test_baselines_pass_the_same_filters(log, server):
    config = make_home_config(nominators={"fresh": {}}, filters={"even_posts": {}})
    for result in replay(log, config, requests=5, builds=1, redis=server.url).results:
        assert {int(item[1:]) % 2 for page in result.pages for item in page} == {0}
        assert result.short_pages == 0


def test_baselines_apply_the_same_where_condition(log, server):
    config = make_home_config(nominators={"fresh": {}}, where={"absent_attribute": "value"})
    results = replay(log, config, requests=5, builds=1, redis=server.url).results
    assert any(result.baseline for result in results)
    assert [item for result in results for page in result.pages for item in page] == []
