"""Temporary Kafka clusters on loopback, for tests and benchmarks: librdkafka's mock cluster, and a real broker."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.servers import HOST, find_free_port, wait_until

FLINK_BUILD_DIRECTORY = Path(__file__).parents[1] / "flink" / "build"  # created by flink/prepare
PARTITION_COUNT = 4  # the mock cluster's fixed number per topic
# The login that the real broker's SASL listener accepts.
JAAS_CONFIG = 'org.apache.kafka.common.security.plain.PlainLoginModule required username="test" password="test";'
_BROKER_PROPERTIES = """
node.id=1
process.roles=broker,controller
listeners=PLAINTEXT://{address},SASL://{sasl_address},CONTROLLER://{controller_address}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT
listener.name.sasl.sasl.enabled.mechanisms=PLAIN
listener.name.sasl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
    user_test="test";
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{controller_address}
log.dirs={directory}/data
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
"""


class KafkaCluster:
    """Produces to and inspects the cluster at `address`."""

    def __init__(self, address):
        self.address = address
        self.client_config = {"bootstrap.servers": address, "log_level": 0}
        self.producer = Producer(self.client_config | {"enable.idempotence": True})

    def create_topic(self, topic):
        admin = AdminClient(self.client_config)
        admin.create_topics([NewTopic(topic, PARTITION_COUNT)], request_timeout=60)[topic].result()
        wait_until(lambda: len(self.get_end_offsets(topic)) == PARTITION_COUNT, KafkaException)

    def send_messages(self, topic, messages, **options):
        """Produce `messages` and flush. A dict is encoded as JSON; any other value is sent unchanged."""
        for message in messages:
            self.producer.produce(topic, json.dumps(message) if isinstance(message, dict) else message, **options)
        assert self.producer.flush(60) == 0

    def get_end_offsets(self, topic):
        with self._open_consumer() as consumer:
            return [consumer.get_watermark_offsets(partition, 60)[1] for partition in self._list_partitions(topic)]

    def get_committed_offsets(self, topic, group):
        with self._open_consumer(group) as consumer:
            return [max(partition.offset, 0) for partition in consumer.committed(self._list_partitions(topic), 60)]

    def wait_until_consumed(self, topic, group, timeout_seconds=60):
        end_offsets = self.get_end_offsets(topic)
        wait_until(lambda: self.get_committed_offsets(topic, group) == end_offsets, KafkaException, timeout_seconds)

    def read_messages(self, topic):
        """Return every message of a topic that has no transactions."""
        messages = []
        expected_count = sum(self.get_end_offsets(topic))
        with self._open_consumer() as consumer:
            consumer.assign(
                [TopicPartition(topic, p.partition, OFFSET_BEGINNING) for p in self._list_partitions(topic)]
            )
            wait_until(lambda: messages.extend(consumer.consume(1000, 0.05)) or len(messages) >= expected_count)
        return messages

    def _list_partitions(self, topic):
        partition_ids = sorted(self.producer.list_topics(topic, 60).topics[topic].partitions)
        return [TopicPartition(topic, partition_id) for partition_id in partition_ids]

    def _open_consumer(self, group="test"):
        return closing(Consumer(self.client_config | {"group.id": group, "enable.auto.commit": False}))


class MockCluster(KafkaCluster):
    """librdkafka's in-process cluster. It lives as long as its owning client, and retains about 4 MB per partition."""

    def __init__(self):
        self._owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = self._owner.list_topics(timeout=60).brokers.values()
        super().__init__(f"{broker.host}:{broker.port}")

    def create_topic(self, topic):
        self._list_partitions(topic)  # a metadata request creates the topic


class KafkaBroker(KafkaCluster):
    """A single KRaft node, which can be killed and restarted with the same ports and data directory."""

    def __init__(self, directory):
        super().__init__(f"{HOST}:{find_free_port()}")
        self.sasl_address = f"{HOST}:{find_free_port()}"
        properties = _BROKER_PROPERTIES.format(
            address=self.address,
            sasl_address=self.sasl_address,
            controller_address=f"{HOST}:{find_free_port()}",
            directory=directory,
        )
        self._config_path = Path(directory, "server.properties")
        self._config_path.write_text(properties)
        class_path = f"{FLINK_BUILD_DIRECTORY}/kafka/*"
        self._java_command = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", class_path]
        arguments = ["kafka.tools.StorageTool", "format", "-t", "feedloomTestClusterIdA", "-c", self._config_path]
        subprocess.run([*self._java_command, *arguments], check=True, capture_output=True)

    def start(self):
        command = [*self._java_command, "kafka.Kafka", self._config_path]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        admin = AdminClient(self.client_config | {"reconnect.backoff.max.ms": 200})
        wait_until(lambda: self.process.poll() is not None or admin.list_topics(timeout=1).brokers, KafkaException, 180)
        assert self.process.poll() is None, f"the broker exited with status {self.process.returncode}"

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def run_kafka_broker():
    with tempfile.TemporaryDirectory() as directory:
        broker = KafkaBroker(directory)
        try:
            broker.start()
            yield broker
        finally:
            broker.kill()


@contextmanager
def run_worker_process(*arguments, **options):
    """Run `feedloom worker ARGUMENTS` in a subprocess, and kill it on exit."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FEEDLOOM_")}
    environment["FEEDLOOM_SNAPSHOT_DIR"] = os.environ.get("FEEDLOOM_SNAPSHOT_DIR", "off")
    command = [sys.executable, "-m", "feedloom.cli", "worker", *map(str, arguments)]
    with subprocess.Popen(command, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_flink_job(*arguments, quick_start=True, **options):
    """Run the job on its own mini-cluster, and kill its process group on exit."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        java_options = f"-Djava.io.tmpdir={directory} -XX:+UseSerialGC"
        if quick_start:
            java_options += " -XX:TieredStopAtLevel=1"
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment |= {"JAVA_TOOL_OPTIONS": java_options, "TMPDIR": directory, "FLINK_LOG_DIR": directory}
        python = FLINK_BUILD_DIRECTORY / "venv/bin/python"
        command = [python, FLINK_BUILD_DIRECTORY.parent / "job.py", "--parallelism", "1", *arguments]
        with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
            try:
                yield process
            except Exception:
                print(*(log.read_text()[-20_000:] for log in Path(directory).glob("*.log")))
                raise
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
