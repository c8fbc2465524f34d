"""Measures what a call exchanges with Redis."""

from typing import NamedTuple

from feedloom.storage.steps import resume_generator


class Traffic(NamedTuple):
    byte_count: int  # of the strings in commands and replies
    round_trip_count: int


def count_bytes(value):
    if isinstance(value, dict):
        return count_bytes(list(value.items()))
    if isinstance(value, (list, tuple)):
        return sum(map(count_bytes, value))
    return len(value) if isinstance(value, (bytes, str)) else 8


def measure_traffic(engine, steps):
    """Run `steps`, which are a call of `engine.service`."""
    byte_counts = []

    def relay_steps():
        is_done, request = resume_generator(steps, None)
        while not is_done:
            reply = yield request
            if isinstance(request, list) and request:
                byte_counts.append(count_bytes([request, reply]))
            is_done, request = resume_generator(steps, reply)

    engine.executor.run(relay_steps())
    return Traffic(byte_count=sum(byte_counts), round_trip_count=len(byte_counts))
