import asyncio
from contextlib import ExitStack

import pytest
import redis.asyncio

from feedloom import AsyncEngine, Engine
from tests import sample_dataset
from tests.helpers import NOW


@pytest.fixture(scope="session")
def expected_results(shared_server):
    """The results of `sample_dataset.run_scenario` in a run with no failure."""
    with Engine(shared_server.url, namespace="clean", clock=lambda: NOW) as engine:
        return sample_dataset.run_scenario(engine)


@pytest.fixture
def exit_stack(shared_server):
    with ExitStack() as exit_stack:
        yield exit_stack


class BlockingAdapter:
    """An AsyncEngine with blocking methods, so that one test covers both engine classes."""

    def __init__(self, engine, runner):
        self.engine = engine
        self.runner = runner

    def __getattr__(self, name):
        return lambda *arguments, **options: self.runner.run(getattr(self.engine, name)(*arguments, **options))


@pytest.fixture(params=["blocking", "asyncio"])
def open_engine(request, exit_stack, clock):
    """Opens an Engine or an AsyncEngine. `target` is a URL, or a function from a redis-py module to a client."""

    def open_engine(target, **options):
        if request.param == "blocking":
            target = target(redis) if callable(target) else target
            return exit_stack.enter_context(Engine(target, clock=clock, **options))
        runner = exit_stack.enter_context(asyncio.Runner())
        if callable(target):
            target = target(redis.asyncio)
            exit_stack.callback(lambda: runner.run(target.aclose()))
        engine = BlockingAdapter(AsyncEngine(target, clock=clock, **options), runner)
        exit_stack.callback(engine.close)
        return engine

    return open_engine
