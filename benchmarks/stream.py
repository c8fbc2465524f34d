"""Measures one Kafka consumer's throughput, and the latency from an impression to the exposure filter.

Run flink/prepare first. Each event's user is sampled independently, so batches have no locality by page or session.
"""

import json
import time
from argparse import ArgumentParser
from collections import deque
from contextlib import ExitStack
from itertools import count

import numpy as np

from feedloom import Engine, Item
from tests.kafka import run_flink_job, run_kafka_broker, run_worker_process
from tests.server.live_server import run_server_process
from tests.servers import start_redis_server

TOPIC = "events"
GROUP = "events"
ITEM_COUNT = 50_000
TICK_SECONDS = 0.005
TYPE_PROBABILITIES = {"impression": 0.8, "view": 0.15, "like": 0.05}


def generate_messages(rng, event_count, user_count):
    """Yield Kafka (key, value) pairs. Values omit `time`, so events take the record's timestamp."""
    item_weights = (np.arange(ITEM_COUNT) + 20.0) ** -0.95
    user_weights = np.exp(1.1 * rng.standard_normal(user_count))
    users = rng.choice(user_count, event_count, p=user_weights / user_weights.sum()).tolist()
    items = rng.choice(ITEM_COUNT, event_count, p=item_weights / item_weights.sum()).tolist()
    types = rng.choice(list(TYPE_PROBABILITIES), event_count, p=list(TYPE_PROBABILITIES.values())).tolist()
    for user, item, event_type in zip(users, items, types, strict=True):
        yield f"user-{user}", f'{{"user": "user-{user}", "item": "item-{item}", "type": "{event_type}"}}'


def send_message(kafka, key, value):
    """Produce one message, waiting while the producer's queue is full."""
    while True:
        try:
            return kafka.producer.produce(TOPIC, value, key)
        except BufferError:
            kafka.producer.poll(0.05)


def measure_throughput(kafka):
    """Return events per second between the group's first and last commits, which excludes process startup."""
    total_count = sum(kafka.get_end_offsets(TOPIC))
    initial_count = 0
    while (committed_count := sum(kafka.get_committed_offsets(TOPIC, GROUP))) < total_count:
        if initial_count == 0:
            initial_count = committed_count
            start = time.monotonic()
        time.sleep(0.25)
    if initial_count == 0:
        raise SystemExit("the backlog was consumed in a single commit; increase --events")
    return (total_count - initial_count) / (time.monotonic() - start)


def measure_latencies(kafka, engine, messages, rate, seconds, probe_numbers):
    """Send `messages` at `rate` and one probe per tick. Return each probe's milliseconds until `seen` is true."""
    pending_probes = deque()
    latencies = []
    start = time.monotonic()
    sent_count = 0
    tick_count = 0
    while pending_probes or tick_count < seconds / TICK_SECONDS:
        while tick_count < min(time.monotonic() - start, seconds) / TICK_SECONDS:
            target_count = round((tick_count + 1) * TICK_SECONDS * rate)
            for key, value in messages[sent_count:target_count]:
                send_message(kafka, key, value)
            sent_count = target_count
            user = f"probe-{next(probe_numbers)}"
            send_message(kafka, user, json.dumps({"user": user, "item": "item-0", "type": "impression"}))
            pending_probes.append((user, start + tick_count * TICK_SECONDS))
            tick_count += 1
        kafka.producer.poll(0)
        # Probes are checked in order, which can only overestimate a latency.
        while pending_probes and engine.seen(pending_probes[0][0], ["item-0"])[0]:
            latencies.append(time.monotonic() - pending_probes.popleft()[1])
        time.sleep(TICK_SECONDS)
    return np.array(latencies) * 1000


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--users", type=int, default=20_000)
    parser.add_argument("--rates", type=int, nargs="*", default=[10_000, 20_000, 30_000], help="events per second")
    parser.add_argument("--seconds", type=float, default=15, help="at each rate")
    parser.add_argument("--flink", action="store_true", help="the Flink job and `feedloom serve`, not the worker")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    probe_numbers = count()
    with ExitStack() as stack:
        kafka = stack.enter_context(run_kafka_broker())
        redis = stack.enter_context(start_redis_server())
        engine = stack.enter_context(Engine(redis.url))
        engine.add_items(Item(id=f"item-{index}", author=f"author-{index // 10}") for index in range(ITEM_COUNT))
        kafka.create_topic(TOPIC)
        for key, value in generate_messages(rng, args.events, args.users):
            send_message(kafka, key, value)
        kafka.producer.flush()
        source_options = "--kafka", kafka.address, "--topic", TOPIC, "--group", GROUP
        if args.flink:
            _, url = stack.enter_context(run_server_process("serve", "--no-build", "--redis", redis.url))
            stack.enter_context(
                run_flink_job("--server", url, *source_options, "--checkpoint-every", "1", quick_start=False)
            )
        else:
            stack.enter_context(run_worker_process("--redis", redis.url, "--build-every", "never", *source_options))
        throughput = measure_throughput(kafka)
        print(f"A backlog of {args.events:,} events by {args.users:,} users: {throughput:,.0f} events/s", flush=True)
        for rate in args.rates:
            messages = list(generate_messages(rng, round(rate * args.seconds), args.users))
            latencies = measure_latencies(kafka, engine, messages, rate, args.seconds, probe_numbers)
            p50, p99, maximum = np.percentile(latencies, [50, 99, 100])
            print(f"Latency at {rate:,} events/s: p50 {p50:.0f} ms, p99 {p99:.0f} ms, max {maximum:.0f} ms")


if __name__ == "__main__":
    main()
