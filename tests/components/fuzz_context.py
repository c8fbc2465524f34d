"""Calls the plug-in API with seeded random arguments. A crash or an infinite loop ends this process, not pytest.

Usage: python -m tests.components.fuzz_context SEED
Prints the counts of results and errors, and the growth in peak RSS.
"""

import faulthandler
import inspect
import itertools
import json
import math
import random
import resource
import sys
import time
from collections import Counter
from typing import ClassVar

import numpy as np

from feedloom import Engine, Event, InputError, Item
from feedloom.index import validation
from feedloom.plugins import BasketArtifact, Nominations, Nominator, Rule, register
from feedloom.storage.keys import hash_item_ids

ITEM_IDS = [f"p{i}" for i in range(300)]
CALLS_PER_METHOD = 300
CPU_LIMIT_SECONDS = 120
SCALARS = [
    *(0, 1, -1, 7, 300, 2**31 - 1, 2**31, 2**32 + 1, sys.maxsize, -sys.maxsize - 1, 10**30, np.int8(5)),
    *(np.uint64(2**64 - 1), 0.5, -0.5, 5e-324, 1e308, math.inf, -math.inf, math.nan, True, None, "5", b"5", 1j),
]
DTYPES = ["i1", "i4", ">i4", "i8", "u8", "f2", "f4", "f8", "c16", "?", "O", "U3"]
outcome_counts = Counter()


def make_invalid_value(rng):
    """Return a scalar, array or iterable of arbitrary type, shape and range."""
    values = np.array(
        rng.choices([-(2**31), -2, -1, 0, 5, 299, 1500, 10**6, 2**31 - 1, 2**40], k=rng.choice([0, 1, 40]))
    )
    with np.errstate(all="ignore"):
        vector = values.astype(rng.choice(DTYPES))
    containers = [
        *(vector, vector[::-2], vector[:, None], vector.tolist(), [vector.tolist()] * 3, np.array(3, np.int32)),
        *(np.zeros((1,) * 20, np.int64), np.zeros(20_000, np.int32), np.broadcast_to(np.int32(0), 10**12)),
        *(np.broadcast_to(np.int64(0), 10**12), range(10**12), itertools.repeat("p1"), rng.choices(SCALARS, k=40)),
        {item_id: rng.choice(SCALARS) for item_id in ITEM_IDS[:2]},
    ]
    return rng.choice(rng.choice([SCALARS, containers]))


def make_valid_arguments(context, candidates, rng):
    """Return a valid value for each parameter name."""
    ids = rng.sample(ITEM_IDS, 40)
    rows = context.catalogue.find(ids)
    counts = dict.fromkeys(("limit", "each", "count", "sample"), rng.choice([3, sys.maxsize]))
    return counts | {
        **dict.fromkeys(("rows", "seeds"), rows),
        **dict.fromkeys(("keys", "items"), hash_item_ids(ids[:3])),
        **dict.fromkeys(("scores", "boosts"), np.ones(40)),
        **dict.fromkeys(("above", "min_quality", "overlap", "size"), 0.5),
        **dict.fromkeys(("people", "whole"), rng.random() < 0.5),
        **dict.fromkeys(("half_life", "max_age"), rng.uniform(1, 1e6)),
        **dict.fromkeys(("ids", "tags"), ids),
        "groups": np.arange(40),
        "row": rows[0],
        "index": "i",
        "name": "fuzz",
        "mask": candidates.rows % 2 == 0,
        "indices": [0, 1],
    }


def fuzz_method(method, context, candidates, rng):
    """Call `method` repeatedly with up to two invalid arguments. Any exception but InputError propagates."""
    names = list(inspect.signature(method).parameters)
    for _ in range(CALLS_PER_METHOD):
        valid_arguments = make_valid_arguments(context, candidates, rng)
        if method.__name__ == "best_of":
            valid_arguments["scores"] = dict.fromkeys(ITEM_IDS, 1.0)
        arguments = {name: valid_arguments[name] for name in names}
        for name in rng.choices(names, k=rng.randrange(3)):
            arguments[name] = make_invalid_value(rng)
        try:
            result = method(**arguments)
        except InputError:
            outcome_counts["errors"] += 1
            continue
        outcome_counts["results"] += 1
        if isinstance(result, Nominations):
            assert len(result.rows) == len(result.scores)
            assert set(context.catalogue.ids(result.rows)) <= set(ITEM_IDS)


def main(seed):
    rng = random.Random(seed)
    validation.MAX_LAZY_LENGTH = 5000  # reaching the real limit in every call would take minutes

    @register("fuzz_arguments")
    class ArgumentFuzzer(Rule):
        inline: ClassVar[bool] = True

        def adjust(self, context, candidates, scores):
            method_names = [
                (context, "best best_of newest hottest popularity recent_items affinity neighbours memory"),
                (context.catalogue, "find authors tags ids item get_exposure_keys get_members"),
                (context.catalogue.row_index, "find"),
                (context.baskets, "count_cooccurrences"),
                (candidates, "filter_by get_provenance"),
            ]
            for target, names in method_names:
                for name in names.split():
                    fuzz_method(getattr(target, name), context, candidates, rng)
            candidates.rows[:] = 2**31 - 1
            candidates.ranks[:] = 2**31 - 1
            return scores

    @register("fuzz_nominations")
    class NominationFuzzer(Nominator):
        inline: ClassVar[bool] = True

        def list_artifacts(self):
            return [BasketArtifact()]

        def nominate(self, context):
            yield from context.read_friend_documents(rng.choice([sys.maxsize, make_invalid_value(rng)]))
            return Nominations(make_invalid_value(rng), rng.choice([np.ones(40), make_invalid_value(rng)]))

    nominators = {"fresh": {}, "fuzz_nominations": {}}
    surfaces = {
        "nominations": {"nominators": nominators},
        "arguments": {"nominators": nominators, "rerank": {"rules": {"fuzz_arguments": {}}}},
    }
    with Engine("memory://", config={"surfaces": surfaces}) as engine:
        now = time.time()
        engine.add_items(
            Item(ITEM_IDS[i], author=f"a{i % 30}", tags=[i % 5], created=now - 100 - i) for i in range(300)
        )
        engine.record(Event(f"u{i % 20}", rng.choice(ITEM_IDS), "like", now - 5 - i % 90) for i in range(600))
        engine.add_baskets({f"b{i}": rng.sample(ITEM_IDS, 8) for i in range(200)})
        engine.build()
        engine.feed("u1", "nominations", peek=True)

        faulthandler.enable()
        cpu_limit = int(time.process_time()) + CPU_LIMIT_SECONDS
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_limit, cpu_limit))
        initial_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        page = engine.feed("u1", "arguments", peek=True)
        assert len(page.ids) == 20
        assert "fuzz_arguments" not in page.degraded
        for _ in range(CALLS_PER_METHOD):
            page = engine.feed("u1", "nominations", peek=True)
            assert len(page.ids) == 20
            assert set(page.degraded) <= {"fuzz_nominations"}
        rss_growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss
    rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    print(json.dumps({**outcome_counts, "rss_growth_bytes": rss_growth * rss_unit_bytes}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
