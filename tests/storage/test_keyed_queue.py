import pytest

from feedloom.storage import keyed_queue
from feedloom.storage.keyed_queue import LEASE_SECONDS, KeyedQueue
from feedloom.storage.steps import Wait


@pytest.fixture
def times(monkeypatch):
    """A list whose last element is the queue's clock."""
    times = [0.0]
    monkeypatch.setattr(keyed_queue, "monotonic", lambda: times[-1])
    return times


def start_calls(queue, keys):
    def send_batches():
        while True:
            yield []

    return [queue.run_in_order(key, send_batches()) for key in keys]


def list_running(calls):
    return [not isinstance(next(call), Wait) for call in calls]


def test_calls_with_one_key_run_in_arrival_order_and_leave_no_state(times):
    queue = KeyedQueue()
    calls = start_calls(queue, "aabaa")
    assert list_running(calls) == [True, False, True, False, False]
    calls.pop(3).close()  # a cancelled waiter
    assert list_running(calls) == [True, False, True, False]
    calls.pop(0).close()
    calls.pop(0).close()  # cancelled after it was given the lease
    assert list_running(calls) == [True, True]
    for call in calls:
        call.close()
    assert not queue._queues


def test_each_call_has_a_full_lease(times):
    calls = start_calls(KeyedQueue(), "a" * 5)
    while calls:
        assert list_running(calls) == [True] + [False] * (len(calls) - 1)
        times.append(times[-1] + 0.9 * LEASE_SECONDS)
        calls.pop(0).close()


def test_an_expired_lease_releases_every_waiter_and_later_calls_form_a_new_queue(times):
    queue = KeyedQueue()
    calls = start_calls(queue, "aaa")
    assert list_running(calls) == [True, False, False]
    times.append(LEASE_SECONDS)
    assert list_running(calls) == [True, True, True]
    later_calls = start_calls(queue, "aa")
    assert list_running(later_calls) == [True, False]
    for call in calls:
        call.close()
    assert list_running(later_calls) == [True, False]
