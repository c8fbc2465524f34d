"""A nominator whose input the log lacks is reported as not evaluated, instead of with metrics of zero."""

import pytest

from feedloom.replay import as_html, tables
from tests.replay.logs import make_basket_records, make_home_config, make_social_records, replay_records

REQUIRED_INPUTS = {
    "subscribed_author": "follows",
    "pals": "follows",
    "best_sellers": "baskets",
    "interests": "interests",
    "text_similarity": "text",
}
CONFIG = make_home_config(
    nominators={
        "fresh": {},
        "subscribed_author": {},
        "pals": {"kind": "friends"},
        "best_sellers": {},
        "interests": {},
        "text_similarity": {},
    }
)


def replay_without(omitted_kind, config):
    records = make_social_records(100) | make_basket_records(20)
    del records[omitted_kind]
    return replay_records(records, config, names=["mine"], mode="ranking", requests=5)


@pytest.mark.parametrize(("kind", "names"), [("follows", "subscribed_author, pals"), ("baskets", "best_sellers")])
def test_missing_input_is_named_in_place_of_metrics(kind, names):
    report = replay_without(kind, CONFIG)
    expected = {name: required for name, required in REQUIRED_INPUTS.items() if required in (kind, "interests", "text")}
    nominators = report.as_dict()["results"][0]["nominators"]
    assert {row["name"]: row["missing_input"] for row in nominators if row["missing_input"]} == expected
    listed_names = set(tables.build_nominator_table(report.results[0])["Nominator"])
    assert listed_names == {"fresh", *REQUIRED_INPUTS} - expected.keys()
    note = f"mine: the log has no {kind}, so these nominators could not be evaluated: {names}."
    assert note in report.notes
    assert note in as_html(report)


def test_report_renders_when_no_nominator_could_be_evaluated():
    report = replay_without("follows", make_home_config(nominators={"subscribed_author": {}}))
    assert tables.build_nominator_table(report.results[0]) == {}
    assert "could not be evaluated: subscribed_author." in as_html(report)
