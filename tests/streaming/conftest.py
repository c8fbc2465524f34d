import os
from contextlib import contextmanager
from threading import Event, Thread

import pytest

from feedloom import Engine
from feedloom.streaming.settings import StreamSettings, WorkerSettings
from feedloom.streaming.worker import Worker
from tests.kafka import FLINK_BUILD_DIRECTORY, MockCluster, run_kafka_broker

CLIENT_PROPERTIES = {"fetch.wait.max.ms": "20", "log_level": "0"}


@pytest.fixture(scope="session")
def mock_cluster():
    return MockCluster()


@pytest.fixture(scope="package")
def broker():
    if not (FLINK_BUILD_DIRECTORY / "done").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run flink/prepare to fetch Kafka and Flink")
    with run_kafka_broker() as broker:
        yield broker


@pytest.fixture(params=["mock_cluster", pytest.param("broker", marks=pytest.mark.servers)])
def kafka(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def topic(kafka):
    """A new topic. Its consumer group has the same name, and its dead letters go to TOPIC.dead."""
    name = f"events-{os.urandom(4).hex()}"
    kafka.create_topic(name)
    if isinstance(kafka, MockCluster):  # it does not support the worker's CreateTopics request
        kafka.create_topic(f"{name}.dead")
    return name


@pytest.fixture
def engine(server):
    with Engine(server.url) as engine:
        yield engine


@pytest.fixture
def run_worker(server, kafka, topic):
    """A context manager that runs a worker on a thread."""
    # The mock cluster delays the first rebalance of a classic-protocol group by three seconds.
    properties = {"group.protocol": "consumer"} if isinstance(kafka, MockCluster) else {}

    @contextmanager
    def run_worker(url=server.url, **options):
        stream = StreamSettings(
            brokers=kafka.address,
            topic=topic,
            group=topic,
            dead_letter_topic=f"{topic}.dead",
            properties=properties | CLIENT_PROPERTIES,
        )
        settings = WorkerSettings(redis_url=url, build_interval_seconds=None, stream=stream, **options)
        with Worker(settings, Event()) as worker:
            thread = Thread(target=worker.run)
            thread.start()
            try:
                yield worker
                assert thread.is_alive()
            finally:
                worker.stop_event.set()
                thread.join()

    return run_worker
