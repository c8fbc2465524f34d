"""Produces invalid messages to the dead-letter topic."""

import logging
import time
from collections.abc import Sequence
from itertools import batched

from confluent_kafka import KafkaError, Message, Producer

from feedloom.errors import StorageError
from feedloom.streaming.admin import translate_kafka_errors
from feedloom.streaming.messages import RejectedMessage
from feedloom.streaming.settings import REQUIRED_PRODUCER_PROPERTIES, StreamSettings

# Without these limits, a message at the brokers' size limit would exceed it once the reason is added.
MAX_VALUE_BYTES = 1 << 16
MAX_KEY_BYTES = 1 << 12
MAX_HEADER_BYTES = 1 << 16  # for all of the original headers
_HEADER_OVERHEAD_BYTES = 8  # an upper bound on the two length prefixes
_FLUSH_BATCH_SIZE = 1000
_log = logging.getLogger("feedloom")


class DeadLetterProducer:
    def __init__(self, settings: StreamSettings) -> None:
        self._topic = settings.dead_letter_topic
        config = settings.make_client_config({"message.timeout.ms": 10_000}) | REQUIRED_PRODUCER_PROPERTIES
        with translate_kafka_errors("use the Kafka properties"):
            self._producer = Producer(config)

    def send(self, rejected: Sequence[RejectedMessage]) -> None:
        """Produce a dead letter for each message, and wait for the brokers' acknowledgements. Raises StorageError."""
        for batch in batched(rejected, _FLUSH_BATCH_SIZE):
            self._send_batch(batch)
        if rejected:
            _log.warning(
                "Sent %d invalid messages to %s. The first is %s: %s",
                len(rejected),
                self._topic,
                _format_source(rejected[0].message),
                rejected[0].reason,
            )

    def _send_batch(self, batch: Sequence[RejectedMessage]) -> None:
        delivery_errors: list[KafkaError | None] = []
        with translate_kafka_errors(f"write to {self._topic}"):
            for message, reason in batch:
                key = message.key()
                value = message.value()
                self._producer.produce(
                    self._topic,
                    value=None if value is None else value[:MAX_VALUE_BYTES],
                    key=None if key is None else key[:MAX_KEY_BYTES],
                    timestamp=_choose_timestamp(message),
                    headers=_build_headers(message, reason),
                    on_delivery=lambda error, _: delivery_errors.append(error),
                )
            self._producer.flush()
        for error in delivery_errors:
            if error:
                raise StorageError(f"cannot write to {self._topic}: {error.str()}")


def _choose_timestamp(message: Message) -> int:
    """Return the message's timestamp in ms, or the current time if it is missing or in the future.

    The timestamp is the default event time, so a replayed message needs it. Brokers reject a future one.
    """
    timestamp_ms = message.timestamp()[1]
    now_ms = int(time.time() * 1000)
    return timestamp_ms if 0 < timestamp_ms < now_ms else now_ms


def _build_headers(message: Message, reason: str) -> list[tuple[str, str | bytes | None]]:
    """Return the original headers that fit in MAX_HEADER_BYTES, in order, followed by the reason and the source."""
    added_headers = {"feedloom.reason": reason, "feedloom.source": _format_source(message)}
    try:
        original_headers = message.headers() or []
    except UnicodeDecodeError, SystemError:  # the client cannot decode a header name that is not UTF-8
        original_headers = []
        message.set_headers([])  # a retry must not read the partly decoded list that the client caches
    assert isinstance(original_headers, list)
    headers = []
    remaining_bytes = MAX_HEADER_BYTES
    for name, value in original_headers:
        size = len(name.encode()) + len(value or b"") + _HEADER_OVERHEAD_BYTES
        if name not in added_headers and size <= remaining_bytes:  # a replayed dead letter has the added ones
            headers.append((name, value))
            remaining_bytes -= size
    return [*headers, *added_headers.items()]


def _format_source(message: Message) -> str:
    return f"{message.topic()}/{message.partition()}/{message.offset()}"
