"""Tracks memory over simulated days of steady traffic, with retention on:  ./dev bench soak [--days N]  (Linux)"""

import argparse
import random
from itertools import count, islice

from benchmarks.sizing import get_resident_bytes
from feedloom import Engine, Event, Item
from tests.servers import start_redis_server

DAY_SECONDS = 86400
CONFIG = {"retention": {"events": "4d", "items": "4d"}, "exposure": {"window": "4d"}}


def simulate_days(url, scale):
    """Yield the day number after each day. `scale` users return daily; all other ids are new each day."""
    rng = random.Random(0)
    now = 1_800_000_000.0
    with Engine(url, config=CONFIG, clock=lambda: now) as engine:
        for day in count():
            item_ids = [f"item {day} {index}" for index in range(10 * scale)]
            users = [f"visitor {day} {index}" for index in range(4 * scale)]
            engine.add_items(
                Item(
                    id=item_id,
                    author=rng.choice(users),
                    lat=rng.gauss(48, 1),
                    lon=rng.gauss(2, 1),
                    tags=[f"{day} {rng.randrange(9)}"],
                )
                for item_id in item_ids
            )
            engine.record(
                Event(user=rng.choice(users), item=rng.choice(item_ids), type="like") for _ in range(20 * scale)
            )
            for user in range(scale):
                now += DAY_SECONDS / scale
                page = engine.feed(user, location=(48, 2), request_id=f"{day}")
                assert len(page.ids) == 20 and not page.degraded
                engine.record(
                    [
                        Event(user=user, item=page.ids[0], type="click"),
                        Event(user=user, item=page.ids[1], type="impression"),
                    ]
                )
            engine.build()
            yield day + 1


def get_redis_bytes(client):
    """Return the memory that Redis uses, excluding client buffers."""
    memory = client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=120)
    day_count = parser.parse_args().days
    print("| Day | Redis | Keys | Process |\n|---|---|---|---|")
    with start_redis_server() as server:
        for day in islice(simulate_days(server.url, 200), day_count):
            if day % max(day_count // 6, 1) == 0:
                sizes = get_redis_bytes(server.client) / 1e6, server.client.dbsize(), get_resident_bytes() / 1e6
                print("| {} | {:.1f} MB | {:,} | {:.0f} MB |".format(day, *sizes), flush=True)


if __name__ == "__main__":
    main()
