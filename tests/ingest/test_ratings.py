"""Rating and value columns."""

import pandas as pd
import pytest

from feedloom import Event, InputError
from feedloom.config import load
from feedloom.ingest import Reading, read
from feedloom.replay.sampling import NextItemSampler, resolve_target_types
from feedloom.replay.timeline import Timeline, iterate_events


def read_text(tmp_path, text, name="events.csv", **options):
    (tmp_path / name).write_text(text)
    with read(events=tmp_path / name, **options) as log:
        return list(log.events())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ratings.csv", "userId,movieId,rating,timestamp\nu,m,1.5,1600000000\n"),
        ("data.inter", "user_id:token\titem_id:token\trating:float\ttimestamp:float\nu\tm\t1.5\t1600000000\n"),
        ("reviews.jsonl", '{"reviewerID": "u", "asin": "m", "overall": 1.5, "unixReviewTime": 1600000000}\n'),
    ],
)
def test_rating_column_gives_rating_events(tmp_path, name, text):
    assert read_text(tmp_path, text, name) == [Event("u", "m", "rating", 1600000000, 1.5)]


def test_stated_type_is_kept_and_a_missing_rating_is_a_view(tmp_path):
    events = read_text(tmp_path, "user,item,type,rating,value\nu,a,purchase,,9.99\nu,b,,2,\nu,c,,,\n")
    assert [(event.type, event.value) for event in events] == [("purchase", 9.99), ("rating", 2), ("view", None)]


def test_data_frame_values_are_exact():
    frame = pd.DataFrame({"user": "u", "item": ["a", "b"], "value": [0.1 + 0.2, None]})
    with read(events=frame) as log:
        assert [event.value for event in log.events()] == [0.1 + 0.2, None]


@pytest.mark.parametrize("text", ["inf", "4 stars"])
def test_invalid_value_is_located(tmp_path, text):
    with pytest.raises(InputError, match=f"line 3.*'{text}' is not a finite number"):
        read_text(tmp_path, f"user,item,rating\nu,a,4\nu,b,{text}\n")


@pytest.mark.parametrize("cell", ["PG-13", "1"])
def test_text_column_or_implicit_feedback_is_not_a_rating(tmp_path, cell):
    events = read_text(tmp_path, "user,item,rating\n" + "".join(f"u,{i},{cell}\n" for i in range(100)))
    assert {(event.type, event.value) for event in events} == {("view", None)}


def test_another_scale_needs_its_own_weights(tmp_path):
    text = "user,item,rating\nu,a,4\nu,b,10\n"
    with pytest.raises(InputError, match="range from 4 to 10, but the built-in scale is 1 to 5"):
        read_text(tmp_path, text)
    config = {"events": {"rating": {"weights_by_value": [[1, -3], [10, 3]]}}}
    assert [event.value for event in read_text(tmp_path, text, config=config)] == [4, 10]
    assert [event.type for event in read_text(tmp_path, text, reading=Reading(columns={"rating": ""}))] == ["view"] * 2


def test_replay_plays_values_and_targets_only_high_ratings():
    ratings = [("ann", 5, 1e9), ("bob", 1, 1e9 + 1), ("cy", 2, 1e9 + 2), ("cy", 4, 1e9 + 2)]
    with read(
        events=[{"user": user, "item": "a", "rating": stars, "time": time} for user, stars, time in ratings]
    ) as log:
        timeline = Timeline(log)
    assert [event.value for event in iterate_events(timeline.events, 0, 3)] == [5, 1, 4]
    sampler = NextItemSampler(timeline, resolve_target_types(load().events, ()), allow_repeats=False)
    assert sampler.target_indices.tolist() == [2]
