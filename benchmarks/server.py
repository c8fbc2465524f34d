"""`http`: throughput and latency of `feedloom serve`. `async`: the overhead of AsyncEngine per request."""

import argparse
import asyncio
import gc
import json
import tempfile
import time
from contextlib import asynccontextmanager
from itertools import count, cycle
from pathlib import Path

import numpy as np
import redis.asyncio
import uvloop

from benchmarks import workload
from feedloom import AsyncEngine, Engine, Event, Item
from feedloom.config.toml_writer import format_config
from tests.server.live_server import run_server_process
from tests.servers import start_redis_server

PAGE_SIZE = 20
FEEDS_PER_WRITE = 5
_post_numbers = count()


def make_post(dataset):
    """Return the fields of a new item at a random location."""
    lat, lon = dataset.sample_location()
    return {"id": f"new-{next(_post_numbers)}", "author": "author-0", "lat": lat, "lon": lon, "quality": 0.8}


class LoadGenerator:
    """A minimal HTTP/1.1 keep-alive client. A client library would use more CPU than the server under test."""

    def __init__(self, dataset, port, write_engine):
        self.dataset = dataset
        self.port = port
        self.write_engine = write_engine
        self.idle_connections = []
        self.users = cycle(dataset.active_users)
        self.pages = []

    async def post_json(self, path, value):
        """POST `value` to /v1/`path` and return the response body."""
        if self.idle_connections:
            reader, writer = self.idle_connections.pop()
        else:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        body = json.dumps(value)
        headers = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        writer.write(f"{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        headers = await reader.readuntil(b"\r\n\r\n")
        response_body = await reader.readexactly(int(headers.partition(b"content-length: ")[2].split()[0]))
        assert headers.startswith(b"HTTP/1.1 200"), response_body
        self.idle_connections.append((reader, writer))
        return response_body

    async def request_feed(self, scheduled_time):
        """Return the latency in seconds since `scheduled_time`, which avoids coordinated omission."""
        user = next(self.users)
        self.pages.append(
            (user, await self.post_json("feed", {"user": user, "location": self.dataset.sample_location()}))
        )
        elapsed = time.perf_counter() - scheduled_time
        if len(self.pages) % FEEDS_PER_WRITE == 0:
            await self.write_post(make_post(self.dataset))
        return elapsed

    async def request_event(self, scheduled_time):
        """Record one like by a new user, and return the latency in seconds since `scheduled_time`."""
        await self.post_json("events", [{"user": f"visitor-{next(_post_numbers)}", "item": "new-0", "type": "like"}])
        return time.perf_counter() - scheduled_time

    async def write_post(self, post):
        """Add `post` and one like, through `write_engine` if it is set and otherwise over HTTP."""
        like = {"user": f"fan-of-{post['id']}", "item": post["id"], "type": "like"}
        if self.write_engine:
            await self.write_engine.add_items([Item(**post)])
            await self.write_engine.record([Event(**like)])
        else:
            await self.post_json("items", [post])
            await self.post_json("events", [like])

    async def run_open_loop(self, rate, seconds):
        """Send Poisson arrivals at `rate` per second, independently of responses. Return latencies in seconds."""
        tasks = []
        for scheduled_time in (
            time.perf_counter() + self.dataset.rng.exponential(1 / rate, int(rate * seconds)).cumsum()
        ).tolist():
            while (delay := scheduled_time - time.perf_counter()) > 0:
                await asyncio.sleep(max(delay, 0.001))
            tasks.append(asyncio.create_task(self.request_feed(scheduled_time)))
        return await asyncio.gather(*tasks)

    async def run_closed_loop(self, connection_count, seconds, send_request=None):
        """Send feeds, or `send_request`, back to back on each connection. Return latencies in seconds."""
        deadline = time.perf_counter() + seconds
        latencies = []

        async def send_requests():
            while (now := time.perf_counter()) < deadline:
                latencies.append(await (send_request or self.request_feed)(now))

        await asyncio.gather(*[send_requests() for _ in range(connection_count)])
        return latencies

    async def report_latencies(self, label, load_test):
        """Await `load_test` and print its throughput and latency percentiles."""
        start = time.perf_counter()
        latencies = 1000 * np.array(await load_test)
        rate = len(latencies) / (time.perf_counter() - start)
        p50, p99 = np.quantile(latencies, [0.5, 0.99])
        print(f"{label:<28}{rate:6.0f} requests/s   p50 {p50:5.2f}   p99 {p99:5.2f}   max {latencies.max():6.2f} ms")

    def check_pages(self):
        """Assert that every page was full and that no user received an item twice."""
        served = {(user, entry["id"]) for user, page in self.pages for entry in json.loads(page)["entries"]}
        assert len(served) == PAGE_SIZE * len(self.pages), "pages were short, or repeated an item"


def benchmark_http(dataset, url, args):
    """Print the throughput and latency of one server process."""

    async def run_load_tests(port):
        async with AsyncEngine(url) as writer:
            client = LoadGenerator(dataset, port, writer)
            await client.report_latencies(f"{args.rate}/s, cold start", client.run_open_loop(args.rate, 5))
            await client.report_latencies(f"{args.rate}/s", client.run_open_loop(args.rate, args.seconds))
            await client.report_latencies("saturated", client.run_closed_loop(args.connections, 10))
        client.write_engine = None
        await client.report_latencies(f"{args.rate}/s, writes over HTTP", client.run_open_loop(args.rate, args.seconds))
        await client.report_latencies("saturated, writes over HTTP", client.run_closed_loop(args.connections, 10))
        await client.report_latencies(
            "single events", client.run_closed_loop(args.connections, 5, client.request_event)
        )
        client.check_pages()

    with tempfile.TemporaryDirectory() as directory:
        config = Path(directory, "feed.toml")
        config.write_text(format_config(workload.CONFIG))
        with run_server_process("serve", "--no-build", "--redis", url, "--config", config) as (_, address):
            uvloop.run(run_load_tests(int(address.rpartition(":")[2])))


def benchmark_async(dataset, url, args):
    """Print the latency of Engine and AsyncEngine in alternating requests, while a third engine writes."""

    @asynccontextmanager
    async def open_with_client():
        async with redis.asyncio.from_url(url) as client:
            yield AsyncEngine(client, config=workload.CONFIG)

    async def compare_engines(label, sync_engine, engine_context):
        latencies = []
        async with engine_context as async_engine:
            for index, user in enumerate(dataset.active_users * 4):
                if index % FEEDS_PER_WRITE == 0:
                    post = Item(**make_post(dataset))
                    writer.add_items([post])
                    writer.record([Event(user="visitor", item=post.id, type="like")])
                location = dataset.sample_location()
                elapsed = {}
                engines = [sync_engine, async_engine]
                if index % 2 == 0:
                    engines.reverse()
                for engine in engines:
                    start = time.perf_counter()
                    page = engine.feed(user, location=location)
                    if engine is async_engine:
                        page = await page
                    elapsed[engine] = time.perf_counter() - start
                    assert len(page.entries) == PAGE_SIZE
                latencies.append((elapsed[sync_engine], elapsed[async_engine]))
        for statistic, aggregate in [("p50", np.median), ("mean", np.mean)]:
            sync_microseconds, async_microseconds = 1e6 * aggregate(latencies[len(dataset.active_users) :], axis=0)
            print(
                f"{label:<24}{statistic:<5} Engine {sync_microseconds:4.0f} µs  "
                f"AsyncEngine {async_microseconds:4.0f} µs  {async_microseconds / sync_microseconds:.2f}×"
            )

    config = workload.CONFIG
    with Engine(url) as writer, Engine(url, config=config) as sync_engine, redis.from_url(url) as client:
        asyncio.run(compare_engines("asyncio, from a URL", sync_engine, AsyncEngine(url, config=config)))
        asyncio.run(compare_engines("asyncio, given a client", Engine(client, config=config), open_with_client()))


def main():
    benchmarks = {"http": benchmark_http, "async": benchmark_async}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--rate", type=int, default=300, help="feeds per second in the latency test")
    parser.add_argument("--seconds", type=float, default=15, help="duration of the latency test")
    parser.add_argument("--connections", type=int, default=16, help="connections in the throughput test")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dataset = workload.generate_dataset(seed=args.seed, now=time.time())
    with start_redis_server() as server:
        with Engine(server.url, config=workload.CONFIG) as engine:
            dataset.load_into(engine)
        gc.collect()
        gc.freeze()
        for name in [args.only] if args.only else benchmarks:
            benchmarks[name](dataset, server.url, args)


if __name__ == "__main__":
    main()
