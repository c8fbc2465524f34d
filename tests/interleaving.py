"""Runs engine calls one round trip at a time, to test races and crashes deterministically."""

from itertools import count

from feedloom.storage.steps import resume_generator


class PausedCall:
    """A call of `engine.calls` that advances only in `run_trips`. Abandoning it simulates a crash."""

    def __init__(self, engine, steps):
        self._engine = engine
        self._steps = steps
        self.is_done, self._request = resume_generator(steps, None)

    def run_trips(self, round_trip_count=None):
        """Send up to `round_trip_count` round trips, or all that remain. Returns whether the call has finished."""
        for _ in count() if round_trip_count is None else range(round_trip_count):
            while not self.is_done and not (isinstance(self._request, list) and self._request):
                self.is_done, self._request = resume_generator(self._steps, [])
            if self.is_done:
                break
            self.is_done, self._request = resume_generator(self._steps, self._engine.executor.send(self._request))
        return self.is_done


def run_interleaved(engine, generator, *calls):
    """Finish `calls`, sending their round trips in an order drawn from the random `generator`."""
    pending = [PausedCall(engine, steps) for steps in calls]
    while pending := [call for call in pending if not call.is_done]:
        generator.choice(pending).run_trips(generator.randint(1, 4))
