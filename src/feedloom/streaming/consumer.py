"""The Kafka consumer. It stores a batch's offsets only after writing the batch, for at-least-once delivery."""

import logging
from collections.abc import Callable
from threading import Event
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from feedloom.engine import Engine
from feedloom.errors import StorageError
from feedloom.storage.backoff import Backoff
from feedloom.streaming.admin import translate_kafka_errors
from feedloom.streaming.dead_letters import DeadLetterProducer
from feedloom.streaming.messages import record_messages
from feedloom.streaming.metrics import WorkerMetrics
from feedloom.streaming.settings import REQUIRED_CONSUMER_PROPERTIES, StreamSettings

MAX_BATCH_SIZE = 50_000
LINGER_SECONDS = 0.02  # the maximum wait for a batch to fill
_RETRY_BACKOFF = Backoff(initial_seconds=0.05, max_seconds=2.0)
_DEFAULT_PROPERTIES = {
    "auto.offset.reset": "earliest",  # a new group starts at the oldest retained record
    "auto.commit.interval.ms": 500,
    "fetch.queue.backoff.ms": 10,  # the default sleeps for a second whenever the local queue is full
    "log_level": 4,  # librdkafka logs an offset reset or a session timeout at warning level
}
_CLASSIC_PROTOCOL_PROPERTIES = {"partition.assignment.strategy": "cooperative-sticky", "session.timeout.ms": 10_000}
_log = logging.getLogger("feedloom")


class _ShutdownRequested(Exception):
    """The stop event was set while a write was being retried."""


class EventConsumer:
    def __init__(self, settings: StreamSettings, metrics: WorkerMetrics, stop_event: Event) -> None:
        self._metrics = metrics
        self._stop_event = stop_event
        self._dead_letter_producer = DeadLetterProducer(settings)
        self._positions: dict[int, int] = {}  # by partition, after the previous poll
        defaults: dict[str, Any] = _DEFAULT_PROPERTIES
        if settings.properties.get("group.protocol") != "consumer":  # with that protocol, the brokers set these
            defaults = defaults | _CLASSIC_PROTOCOL_PROPERTIES
        config = settings.make_client_config(defaults) | REQUIRED_CONSUMER_PROPERTIES | {"group.id": settings.group}
        with translate_kafka_errors("use the Kafka properties"):
            self._consumer = Consumer(config)
        self._consumer.subscribe([settings.topic])

    def process_batch(self, get_engine: Callable[[], Engine], on_retry: Callable[[], None]) -> None:
        """Poll one batch, write it, and store its offsets. On shutdown before the write, no offset is stored.

        `on_retry` is called between attempts at a write, and may change the result of `get_engine`.
        """
        batch, positions = self._poll_batch()
        if batch:
            try:
                rejected = self._retry_until_stopped("redis", lambda: record_messages(get_engine(), batch), on_retry)
                self._retry_until_stopped("kafka", lambda: self._dead_letter_producer.send(rejected), on_retry)
            except _ShutdownRequested:
                return
            self._metrics.events.inc(len(batch) - len(rejected))
            self._metrics.dead_letters.inc(len(rejected))
        self._store_offsets(batch, positions)

    def close(self) -> None:
        """Commit the stored offsets and leave the consumer group."""
        self._consumer.close()

    def _poll_batch(self) -> tuple[list[Message], list[TopicPartition]]:
        """Return the next messages, and the consumer's position in each partition where this poll changed it.

        A position also passes transaction markers and aborted records, which librdkafka does not deliver.
        """
        batch = []
        with translate_kafka_errors("read from Kafka"):
            polled = self._consumer.consume(MAX_BATCH_SIZE, LINGER_SECONDS)
            for message in polled:
                if error := message.error():
                    _handle_consumer_error(error)
                else:
                    batch.append(message)
            positions = self._consumer.position(self._consumer.assignment())
        previous_offsets = self._positions
        self._positions = {position.partition: position.offset for position in positions}
        if len(batch) < len(polled):  # an error event can move a position past a record that was not fetched
            return batch, []
        # An unchanged position may be stale: librdkafka does not lower it when a truncated log resets the offset.
        return batch, [
            position
            for position in positions
            if position.offset >= 0 and position.offset != previous_offsets.get(position.partition)
        ]

    def _store_offsets(self, batch: list[Message], positions: list[TopicPartition]) -> None:
        """Store, for each partition, its entry in `positions` or else the offset after its last message in `batch`."""
        last_messages = {message.partition(): message for message in batch}
        new_positions = {position.partition: position for position in positions}
        for partition in last_messages.keys() | new_positions.keys():
            try:
                if partition in new_positions:
                    self._consumer.store_offsets(offsets=[new_positions[partition]])
                else:
                    self._consumer.store_offsets(last_messages[partition])
            except KafkaException as error:  # the partition was revoked, and its new owner reads the batch again
                _log.info("Cannot store the offset of partition %s: %s", partition, error.args[0].str())

    def _retry_until_stopped[T](self, destination: str, write: Callable[[], T], on_retry: Callable[[], None]) -> T:
        """Return `write()`, retrying StorageError with exponential backoff. Raises _ShutdownRequested."""
        retry_count = 0
        while True:
            try:
                return write()
            except StorageError as error:
                self._metrics.retries.labels(destination).inc()
                _log.warning("Writing the batch to %s failed and will be retried: %s", destination, error)
            if self._stop_event.wait(_RETRY_BACKOFF.get_delay(retry_count)):
                raise _ShutdownRequested
            on_retry()
            retry_count += 1


def _handle_consumer_error(error: KafkaError) -> None:
    """Raise KafkaException for a fatal error event. Log any other, since librdkafka recovers from it."""
    if error.fatal() or error.code() in (KafkaError._FATAL, KafkaError._AUTO_OFFSET_RESET):
        raise KafkaException(error)
    _log.warning("Kafka: %s", error.str())
