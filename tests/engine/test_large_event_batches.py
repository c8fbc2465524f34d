"""A `record` call with more events than fit in one batch."""

from collections import Counter

import pytest

from feedloom import Event, InputError
from feedloom.engine import events
from tests import sample_dataset
from tests.helpers import NOW


@pytest.fixture
def set_small_batches(monkeypatch):
    def set_small_batches():
        monkeypatch.setattr(events, "_BATCH_SIZE", 40)
        monkeypatch.setattr(events, "_WRITE_BATCH_SIZE", 90)

    return set_small_batches


def test_stored_state_is_independent_of_batch_size(make_engine, set_small_batches):
    expected = sample_dataset.read_state(sample_dataset.apply_writes(make_engine(namespace="short")))
    set_small_batches()
    assert sample_dataset.read_state(sample_dataset.apply_writes(make_engine(namespace="long"))) == expected


def test_each_user_is_read_about_once_and_an_invalid_last_event_writes_nothing(
    make_engine, set_small_batches, monkeypatch
):
    set_small_batches()
    engine, events = make_engine(), [Event(n % 100, n, time=NOW - n) for n in range(1000)]
    with pytest.raises(InputError, match=r"events\[1000\]"):
        engine.record([*events, Event("", "a")])
    assert not engine.is_known(0)

    command_counts, send = Counter(), engine.executor.send
    monkeypatch.setattr(
        engine.executor, "send", lambda batch: command_counts.update(command[0] for command in batch) or send(batch)
    )
    engine.record(events)
    assert 100 <= command_counts["HGETALL"] < 130
    assert len(engine.export_user(99)["events"]) == 10
