"""Kafka admin requests: topic checks and consumer group lag."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import ConsumerGroupTopicPartitions, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from feedloom.errors import ConfigError, StorageError, suggest_name
from feedloom.streaming.settings import StreamSettings

STARTUP_TIMEOUT_SECONDS = 15.0
REQUEST_TIMEOUT_SECONDS = 2.0
DEAD_LETTER_RETENTION_MS = 30 * 86_400_000


@contextmanager
def translate_kafka_errors(action: str) -> Iterator[None]:
    """Re-raise KafkaException as ConfigError for an invalid property, or as StorageError, naming `action`."""
    try:
        yield
    except KafkaException as error:
        cause = error.args[0]
        message = f"cannot {action}: {cause.str()}"
        if cause.code() == KafkaError._INVALID_ARG:
            raise ConfigError(message) from error
        raise StorageError(message) from error


class KafkaAdmin:
    def __init__(self, settings: StreamSettings) -> None:
        self.settings = settings
        with translate_kafka_errors("use the Kafka properties"):
            self._client = AdminClient(settings.make_client_config({"allow.auto.create.topics": False}))

    def ensure_topics(self) -> None:
        """Raise ConfigError if the event topic is missing, and create the dead-letter topic if that is missing."""
        settings = self.settings
        with translate_kafka_errors(f"reach Kafka at {settings.brokers}"):
            topics = self._client.list_topics(timeout=STARTUP_TIMEOUT_SECONDS).topics
        if settings.topic not in topics:
            suggestion = suggest_name(settings.topic, [name for name in topics if not name.startswith("__")])
            raise ConfigError(f"Kafka has no topic {settings.topic!r} that this client can access; {suggestion:.200}")
        if settings.dead_letter_topic not in topics:
            self._create_dead_letter_topic(settings.dead_letter_topic)

    def get_lag(self) -> dict[int, int]:
        """Return, by partition, the number of records after the group's committed offset.

        The offsets come from the brokers, so the result is correct even when every worker is blocked.
        """
        topic = self.settings.topic
        group = self.settings.group
        with translate_kafka_errors("read the consumer group's lag"):
            metadata = self._client.list_topics(topic, timeout=REQUEST_TIMEOUT_SECONDS).topics[topic]
            partitions = [TopicPartition(topic, partition_id) for partition_id in metadata.partitions]
            if not partitions:
                return {}
            request = [ConsumerGroupTopicPartitions(group, partitions)]
            futures = self._client.list_consumer_group_offsets(request, request_timeout=REQUEST_TIMEOUT_SECONDS)
            committed_offsets = futures[group].result().topic_partitions
            start_offsets = self._list_offsets(partitions, OffsetSpec.earliest())  # type: ignore[no-untyped-call]
            end_offsets = self._list_offsets(partitions, OffsetSpec.latest())  # type: ignore[no-untyped-call]
        lag = {}
        for committed in committed_offsets:
            next_offset = max(committed.offset, start_offsets[committed.partition])
            lag[committed.partition] = max(end_offsets[committed.partition] - next_offset, 0)
        return lag

    def _create_dead_letter_topic(self, name: str) -> None:
        topic = NewTopic(name, num_partitions=1, config={"retention.ms": str(DEAD_LETTER_RETENTION_MS)})
        with translate_kafka_errors(f"create the dead-letter topic {name!r}"):
            error = self._client.create_topics([topic], request_timeout=STARTUP_TIMEOUT_SECONDS)[name].exception()
            if error and error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:  # another worker created it
                raise error

    def _list_offsets(self, partitions: list[TopicPartition], spec: OffsetSpec) -> dict[int, int]:
        """Return the offset that `spec` selects in each partition, excluding open transactions."""
        futures = self._client.list_offsets(
            dict.fromkeys(partitions, spec),
            isolation_level=IsolationLevel.READ_COMMITTED,
            request_timeout=REQUEST_TIMEOUT_SECONDS,
        )
        return {partition.partition: future.result().offset for partition, future in futures.items()}
