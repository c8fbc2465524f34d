"""Parses Kafka messages into events and records them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from pydantic_core import from_json
lazy from confluent_kafka import Message

from feedloom.engine import Engine
from feedloom.engine.events import validate_event
from feedloom.errors import InputError, suggest_name
from feedloom.records import DEFAULT_EVENT_TYPE, Event, parse_json_time

WRITER_THREAD_COUNT = 2
_EVENT_FIELDS = ("user", "item", "type", "time", "value")


class RejectedMessage(NamedTuple):
    message: Message
    reason: str


def record_messages(engine: Engine, messages: Sequence[Message]) -> list[RejectedMessage]:
    """Record every valid event and return the invalid messages. Idempotent. Raises StorageError."""
    rejected = []
    parsed_messages = []
    events = []
    for message in messages:
        try:
            events.append(parse_event(message))
            parsed_messages.append(message)
        except InputError as error:
            rejected.append(RejectedMessage(message=message, reason=str(error)))
    try:
        _record_concurrently(engine, events)
    except InputError:  # validating events singly is slow, so it is done only after the engine rejects the batch
        type_codes = engine.service.runtime.compiled_config.type_codes
        valid_pairs = []
        for message, event in zip(parsed_messages, events, strict=True):
            try:
                validate_event(event, type_codes)
                valid_pairs.append((message, event))
            except InputError as error:
                rejected.append(RejectedMessage(message=message, reason=str(error)))
        rejected += _isolate_invalid_events(engine, valid_pairs)
    return rejected


def _record_concurrently(engine: Engine, events: list[Event]) -> None:
    """Record `events` on several threads, to overlap computation with I/O. Sharding by user avoids write conflicts."""
    shards: list[list[Event]] = [[] for _ in range(WRITER_THREAD_COUNT)]
    for event in events:
        shards[hash(str(event.user)) % WRITER_THREAD_COUNT].append(event)
    with ThreadPoolExecutor(WRITER_THREAD_COUNT) as pool:
        list(pool.map(engine.record, shards))


def parse_event(message: Message) -> Event:
    """Return the event in the message's JSON value, or raise InputError. The engine validates the field values."""
    try:
        fields = from_json(message.value() or b"")
    except ValueError as error:
        raise InputError(f"the message is not JSON: {error}") from None
    try:
        event = Event(**fields)
    except TypeError:
        raise InputError(_describe_schema_error(fields)) from None
    if event.type is None:
        event.type = DEFAULT_EVENT_TYPE
    time: Any = event.time
    if time is None:
        # The time is part of an event's identity, so the default must be the same for each redelivery.
        timestamp_ms = message.timestamp()[1]
        if timestamp_ms < 0:
            raise InputError("time is missing, and the Kafka record has no timestamp")
        event.time = timestamp_ms / 1000
    elif type(time) is str:
        try:
            event.time = parse_json_time(time)  # type: ignore[assignment]
        except ValueError as error:
            raise InputError(f"time {error}") from None
    return event


def _describe_schema_error(fields: object) -> str:
    """Return the reason why `Event(**fields)` raised TypeError."""
    if not isinstance(fields, dict):
        return "the message is not a JSON object"
    for name in fields:
        if name not in _EVENT_FIELDS:
            return f"{name!r:.80} is not a field of an event; {suggest_name(name, _EVENT_FIELDS)}"
    return "item is missing" if "user" in fields else "user is missing"


def _isolate_invalid_events(engine: Engine, pairs: list[tuple[Message, Event]]) -> list[RejectedMessage]:
    """Record `pairs`, bisecting to find and return those that conflict with stored data, as in a hash collision."""
    try:
        engine.record([event for _, event in pairs])
    except InputError as error:
        if len(pairs) <= 1:
            return [RejectedMessage(message=message, reason=str(error)) for message, _ in pairs]
        middle = len(pairs) // 2
        return _isolate_invalid_events(engine, pairs[:middle]) + _isolate_invalid_events(engine, pairs[middle:])
    return []
