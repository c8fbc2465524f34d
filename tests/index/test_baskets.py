import asyncio
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.baskets import compute_hit_rate, make_config, read_baskets
from feedloom import AsyncEngine, Engine, InputError, Item
from feedloom.index.baskets import BasketIndex
from feedloom.index.key_index import CapacityError
from feedloom.kernels.arrays import unpack_int64
from feedloom.kernels.types import NO_KEYS
from feedloom.storage import baskets as stored
from feedloom.storage.keys import hash_item_id, hash_item_ids
from tests.helpers import get_source_scores

EXAMPLE_BASKETS = {"1": ["A", "B", "C"], "2": ["A", "B", "C", "D"], "3": ["A", "E"], "4": ["B", "E"]}
CONFIG = make_config(
    strict={"kind": "cart", "backoff": False},
    loose={"kind": "cart", "overlap_power": 3, "size_power": 0.5},
    together={"kind": "bought_together"},
    sampled={"kind": "cart", "backoff": False, "sample": 400},
)


def get_scores(engine, surface, *cart, limit=100):
    page = engine.feed(None, surface, items=cart, limit=limit)
    assert not page.degraded
    return get_source_scores(page, surface)


@pytest.fixture
def engine(make_engine):
    engine = make_engine(CONFIG)
    engine.add_baskets(EXAMPLE_BASKETS)
    return engine


def test_strict_cart_counts_baskets_that_contain_every_item(engine):
    assert list(get_scores(engine, "strict", "A", "B").items()) == [("C", 2), ("D", 1)]
    assert get_scores(engine, "strict", "C", "E") == {}
    assert get_scores(engine, "strict", "A", "never sold") == {}


def test_partial_matches_are_weighted_by_overlap(engine):
    expected = {"C": 8 / math.sqrt(3) + 8 / 2, "D": 8 / 2, "E": 2 / math.sqrt(2)}
    assert get_scores(engine, "loose", "A", "B", "never sold") == pytest.approx(expected)


def test_the_built_in_surfaces_serve_baskets_without_a_build(engine):
    assert engine.feed(None, "cart", items=["A", "B"]).ids == ["C", "D", "E"]
    page = engine.feed("ann", "related", items=["D"])
    assert page.ids[0] == "C"
    assert [entry.reason for entry in page.entries] == ["Often bought together"] * 3 + ["Best seller"]


def test_an_empty_cart_gets_best_sellers(engine):
    assert get_source_scores(engine.feed(None, "cart"), "best_sellers") == {"A": 3, "B": 3, "C": 2, "E": 2, "D": 1}
    engine.add_baskets({"5": ["D"], "3": []})
    assert get_source_scores(engine.feed(None, "cart"), "best_sellers") == {"A": 2, "B": 3, "C": 2, "E": 1, "D": 2}


def test_bought_together_matches_the_solr_score_nodes_formula(engine):
    def compute_solr_score(tf, df):
        return (1 + math.log(tf)) * (1 + math.log((11 + 1) / (df + 1)))

    expected = {
        "B": compute_solr_score(2, 3),
        "C": compute_solr_score(2, 2),
        "D": compute_solr_score(1, 1),
        "E": compute_solr_score(1, 2),
    }
    assert get_scores(engine, "together", "A") == pytest.approx(expected)


def test_shortlist_keeps_ties_and_counts_only_eligible_items(make_engine):
    engine = make_engine(make_config(together={"kind": "bought_together", "shortlist": 2}))
    engine.add_baskets({i: ["x", *items] for i, items in enumerate(["abcde", "abcd", "abc", "a"])})
    assert set(get_scores(engine, "together", "x")) == {"a", "b", "c"}
    engine.remove_items(["a", "b"])
    assert set(get_scores(engine, "together", "x")) == {"c", "d"}


def test_another_process_sees_a_basket_added_replaced_and_deleted_at_once(engine, make_engine):
    other_engine = make_engine(CONFIG)
    assert get_scores(other_engine, "strict", "A", "B") == {"C": 2, "D": 1}
    engine.add_baskets({5: ["A", "B", "F", "F", 7]})
    assert get_scores(other_engine, "strict", "A", "B") == {"C": 2, "D": 1, "F": 1, "7": 1}
    engine.add_baskets({"5": ["B", "A", "D"]})
    assert get_scores(other_engine, "strict", "A", "B") == {"C": 2, "D": 2}
    engine.add_baskets([("2", []), ("never added", ())])
    engine.build()
    assert (
        get_scores(other_engine, "strict", "A", "B")
        == get_scores(make_engine(CONFIG), "strict", "A", "B")
        == {"C": 1, "D": 1}
    )


def test_adding_the_same_baskets_again_writes_nothing(engine, client):
    log = engine.service.runtime.baskets.log
    head = client.get(log.head)
    engine.add_baskets({name: reversed(items) for name, items in EXAMPLE_BASKETS.items()})
    assert client.get(log.head) == head


def test_a_basket_cannot_publish_an_item_that_was_not_added(engine):
    engine.add_items([Item("D")])
    assert get_scores(engine, "strict", "A", "B") == {"D": 1}


@pytest.mark.parametrize(
    ("baskets", "message"),
    [
        ("AB", "baskets must be a list"),
        ([["A", "B", "C"]], "must map each basket's id to its items, but entry 0"),
        ({"ok": ["A"], "bad": "AB"}, r"baskets\['bad'\]: items must be a list"),
        ({"ok": ["A"], "bad": ["A", None]}, r"baskets\['bad'\]: items\[1\] must be a string or an integer"),
        ({"ok": ["A"], "bad": [["A"]]}, r"items\[0\] must be a string"),
        ({"ok": ["A"], "": ["A"]}, "its id is empty"),
        ({"ok": ["A"], "endless": count()}, "more than 10,000 items"),
    ],
)
def test_invalid_baskets_are_rejected_before_any_write(make_engine, client, baskets, message):
    with pytest.raises(InputError, match=message):
        make_engine().add_baskets(baskets)
    assert not list(client.scan_iter())


def test_replica_reloads_after_the_change_log_is_trimmed(engine, make_engine, monkeypatch):
    monkeypatch.setattr(stored, "LOGGED_BYTES", 100)
    other_engine = make_engine(CONFIG)
    other_engine.warm()
    for i in range(10):
        engine.add_baskets({f"more{i}": ["A", "B", "D"]})
    assert get_scores(other_engine, "strict", "A", "B") == {"C": 2, "D": 11}


def test_an_emptied_redis_empties_the_index(engine, client):
    engine.warm()
    client.flushall()
    engine.add_baskets({"1": ["A", "B", "Z"]})
    assert get_scores(engine, "strict", "A", "B") == {"Z": 1}


def test_index_grows_beyond_its_initial_capacity(engine):
    engine.warm()
    engine.add_baskets({f"more{i}": ["A", "B", "D", f"new{i}"] for i in range(1500)})
    assert list(get_scores(engine, "strict", "A", "B", limit=2).items()) == [("D", 1501), ("C", 2)]


def test_a_common_item_is_sampled_the_same_way_whatever_the_order_of_arrival(make_engine):
    baskets = [(i, ["bag", f"half{i % 2}", *["rare"] * (i < 7)]) for i in range(2000)]
    first, second = make_engine(CONFIG, "first"), make_engine(CONFIG, "second")
    first.add_baskets([*baskets, ("gone", ["bag", "half0"])])
    first.add_baskets({"gone": []})
    second.add_baskets(baskets[1900:])
    second.warm()
    second.add_baskets(baskets[::-1])
    actual = get_scores(first, "sampled", "bag")
    assert actual == get_scores(second, "sampled", "bag")
    assert actual["half0"] + actual["half1"] == 2000
    assert actual["half0"] == pytest.approx(1000, rel=0.15)
    assert get_scores(first, "sampled", "bag", "rare") == {"half0": 4, "half1": 3}


def test_concurrent_writers_and_readers_agree_with_a_fresh_load(engine, make_engine):
    def write_and_read(seed):
        rng = random.Random(seed)
        for i in range(15):
            basket_id = f"own{seed}-{i}"
            engine.add_baskets({rng.randrange(9): rng.sample("ABCDEF", rng.randrange(5)), basket_id: [basket_id, "Z"]})
            assert get_scores(engine, "strict", basket_id) == {"Z": 1}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_read, range(4)))
    new_engine = make_engine(CONFIG)
    assert [get_scores(engine, "loose", item) for item in "ABCZ"] == [
        get_scores(new_engine, "loose", item) for item in "ABCZ"
    ]


def test_a_warm_cart_takes_one_round_trip(engine, monkeypatch):
    engine.feed(None, "cart", items=["A"])
    batches, send = [], engine.executor.send
    monkeypatch.setattr(engine.executor, "send", lambda batch: batches.append(batch) or send(batch))
    assert engine.feed("ann", "cart", items=["A", "B"]).ids == ["C", "D", "E"]
    assert len(batches) == 1


@pytest.mark.parametrize("surface", ["cart", "related"])
def test_built_in_surfaces_use_both_nominators(engine, surface):
    assert set(engine.feed(None, surface, items=["A", "B"]).entries[0].sources) == {"cart", "bought_together"}


def test_async_carts_share_one_load():
    async def request_carts():
        async with AsyncEngine("memory://") as engine:
            await engine.add_baskets(EXAMPLE_BASKETS)
            return await asyncio.gather(*[engine.feed(None, "cart", items=["A", "B"]) for _ in range(5)])

    assert [page.ids for page in asyncio.run(request_carts())] == [["C", "D", "E"]] * 5


ITEMS = st.sets(st.sampled_from("abcdefgh"), max_size=6)


@given(st.lists(st.lists(st.tuples(st.integers(0, 12), ITEMS), max_size=8), max_size=8), ITEMS, st.booleans())
def test_any_sequence_of_changes_matches_brute_force(batches, cart, whole):
    index, baskets = BasketIndex(NO_KEYS), {}
    for i, batch in enumerate(batches):
        changes = unpack_int64(
            b"".join(stored.pack_basket(b"%d" % name, hash_item_ids(items).tolist()) for name, items in batch)
        )
        baskets.update(batch)
        try:
            if i % 3 == 2:
                raise CapacityError
            index.apply_changes(changes)
        except CapacityError:
            index = index.copy_with_capacity(changes)
    expected = Counter()
    for items in baskets.values():
        if items & cart and (cart <= items or not whole):
            expected.update({hash_item_id(item): len(items & cart) ** 2 / len(items) for item in items - cart})
    basket_counts = Counter(hash_item_id(item) for items in baskets.values() for item in items)
    actual = index.count_cooccurrences(hash_item_ids(cart), 1000, whole=whole, overlap=2, size=1)
    assert dict(zip(actual.keys.tolist(), actual.shared.tolist(), strict=True)) == pytest.approx(dict(expected))
    assert actual.baskets.tolist() == [basket_counts[key] for key in actual.keys.tolist()]
    assert index.line_count == basket_counts.total()


def test_mustard_scores_match_solr(external_data_directory):
    with Engine("memory://", config=make_config(together={"kind": "bought_together", "shortlist": 10})) as engine:
        engine.add_baskets(read_baskets(external_data_directory / "data/mustard/baskets.csv.gz"))
        actual = get_scores(engine, "together", "mustard")
    assert set(list(actual)[:3]) == {"meat", "saussages_type_1", "saussages_type_2"}
    assert [*list(actual.values())[:3], actual["grocery_bag"]] == pytest.approx([20.32023] * 3 + [16.909515])


def test_related_surface_ranks_associated_items_above_a_ubiquitous_item(external_data_directory):
    with Engine("memory://") as engine:
        engine.add_baskets(read_baskets(external_data_directory / "data/mustard/baskets.csv.gz"))
        actual = engine.feed(None, "related", items=["mustard"], limit=10).ids
    assert set(actual[:3]) == {"meat", "saussages_type_1", "saussages_type_2"}


def test_cart_surface_hit_rate_on_held_out_groceries(external_data_directory, server):
    baskets = list(read_baskets(external_data_directory / "data/groceries/baskets.csv.gz").items())
    training_count = len(baskets) * 4 // 5
    with Engine(server.url) as engine:
        engine.add_baskets(baskets[:training_count])
        assert compute_hit_rate(engine, "cart", [items for _, items in baskets[training_count:]], range(2)) >= 0.39
