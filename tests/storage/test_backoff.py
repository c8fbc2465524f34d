import pytest

from feedloom import StorageError
from feedloom.storage import backoff
from feedloom.storage.backoff import Backoff, ConflictBackoff


def test_delay_doubles_up_to_the_maximum():
    policy = Backoff(initial_seconds=0.25, max_seconds=1.5)
    assert [policy.get_delay(retry_count) for retry_count in (0, 1, 2, 3, 10**6)] == [0.25, 0.5, 1, 1.5, 1.5]


def test_jitter_scales_the_delay(monkeypatch):
    monkeypatch.setattr(backoff.random, "random", lambda: 0.25)
    assert Backoff(initial_seconds=1, max_seconds=8, has_jitter=True).get_delay(2) == 1


def test_conflict_timeout_starts_at_the_first_conflict_and_names_the_key(monkeypatch):
    conflicts = ConflictBackoff()
    for now in (1000, 1000 + backoff.CAS_TIMEOUT_SECONDS):
        monkeypatch.setattr(backoff.time, "monotonic", lambda now=now: now)
        assert 0 <= conflicts.record_conflict("key").seconds < 0.001
    monkeypatch.setattr(backoff.time, "monotonic", lambda: 1001 + backoff.CAS_TIMEOUT_SECONDS)
    with pytest.raises(StorageError, match="compare-and-set on 'key' timed out after 10 s and 3 write conflicts"):
        conflicts.record_conflict("key")
