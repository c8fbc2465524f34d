"""The session mode records the exposure of each page."""

from tests.helpers import DAY, HOUR, NOW
from tests.replay.logs import make_event, make_home_config, replay_records

ITEMS = [{"item": f"p{n}", "created": NOW - 1 - n} for n in range(400)]


def replay_sessions(events, item_count=5, global_config=None, **table):
    config = (global_config or {}) | make_home_config(
        **{"nominators": {"fresh": {}}, "ranker": {"kind": "merged"}} | table
    )
    options = {"mode": "session", "start": NOW, "limit": 2 if item_count < 100 else 40}
    return replay_records({"items": ITEMS[:item_count], "events": events}, config, **options)


def test_session_makes_one_request_with_all_its_relevant_items():
    report = replay_sessions(
        [make_event("bob", "p0", NOW), make_event("bob", "p1", NOW + 60), make_event("bob", "p4", NOW + HOUR)]
    )
    assert [request.relevant_items for request in report.evaluation_requests] == [["p0", "p1"], ["p4"]]
    assert (report.results[0].pages, report.results[0].ndcg) == ([["p0", "p1"], ["p2", "p3"]], 0.5)


def test_exposure_stops_repeats_and_shortens_pages():
    events = [make_event("bob", item, NOW + n * HOUR) for n, item in enumerate(["p3", "p2", "p4"])]
    served, off = (replay_sessions(events, exposure=exposure).results[0] for exposure in ("served", "off"))
    assert served.pages == [["p0", "p1"], ["p2", "p4"], []]
    assert (served.session.repeat_rate, served.short_pages, served.funnel["exposure"]) == (0, 1 / 3, 1)
    assert served.session.false_positive_losses == 0
    assert (off.session.repeat_rate, off.short_pages) == (4 / 6, 0)


def test_logged_impressions_determine_exposure():
    events = [make_event("bob", "p4", NOW), make_event("bob", "p3", NOW + DAY)]
    assumed = replay_sessions(events, exposure="impressed").results[0]
    logged = replay_sessions([*events, make_event("bob", "p0", NOW + 1, "impression")], exposure="impressed").results[0]
    assert (assumed.pages[1], logged.pages[1]) == (["p2", "p3"], ["p1", "p2"])
    assert logged.session.repeat_rate == 0


def test_high_error_rate_causes_false_positive_losses():
    events = [make_event("bob", f"p{399 - n}", NOW + n * HOUR) for n in range(4)]
    events += [make_event("bob", f"p{n}", NOW + 5 * HOUR + n) for n in range(300, 390)]
    high_rate, low_rate = (
        replay_sessions(events, 400, {"exposure": {"error_rate": rate}}).results[0] for rate in (0.5, 1e-6)
    )
    assert high_rate.session.false_positive_losses > 0 == low_rate.session.false_positive_losses


def test_cache_nominator_entries_are_counted():
    events = [make_event("bob", "p4", NOW), make_event("bob", "p2", NOW + HOUR)]
    session = replay_sessions(events, nominators={"fresh": {}, "cache": {}}).results[0].session
    assert (session.cache_share, session.cache_hits) == (0.5, 1)
