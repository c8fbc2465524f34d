import pytest

from feedloom import ingest
from feedloom.replay import replay
from tests.replay.logs import make_social_records


@pytest.fixture(scope="session")
def records():
    return make_social_records()


@pytest.fixture(scope="session")
def log(records):
    with ingest.read(**records) as log:
        yield log


@pytest.fixture(scope="session")
def report(log):
    """The built-in configuration and the baselines, embedded."""
    return replay(log, requests=80, builds=2)
