import os

from feedloom.storage.lock import CooperativeLock
from feedloom.storage.steps import resume_generator

ACQUIRED = (True, None)


def test_release_wakes_the_waiters_and_one_of_them_acquires():
    lock = CooperativeLock()
    assert resume_generator(lock.acquire(), None) == ACQUIRED
    waiters = [lock.acquire(), lock.acquire()]
    futures = [next(waiter).futures[0] for waiter in waiters]
    assert not any(future.cancel() or future.done() for future in futures)
    lock.release()
    assert all(future.done() for future in futures)
    assert [resume_generator(waiter, None)[0] for waiter in waiters] == [True, False]


def test_lock_is_free_in_a_process_with_another_pid(monkeypatch):
    lock = CooperativeLock()
    assert resume_generator(lock.acquire(), None) == ACQUIRED
    child_pid = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child_pid)
    assert resume_generator(lock.acquire(), None) == ACQUIRED
