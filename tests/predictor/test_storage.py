"""A Predictor's storage guarantees under concurrent writers, crashes, restores and differently configured clients."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from feedloom import Matrix, Predictor, StorageError
from feedloom.predictor import id_store, lease, list_store
from feedloom.predictor.lease import WriteLease
from feedloom.storage.executor import RedisExecutor
from tests.servers import find_free_port, start_redis_server

MATRICES = {"m": Matrix()}
KEY_PREFIX = "feedloom-predictor:{core}:"
ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def assert_predictor_contract(predictor):
    predictor.add_pairs("m", [("s", "é"), ("s", "b"), ("s", "c"), ("t", "é"), ("t", "b")])
    predictor.process()
    predictor.add_to_matrix("m", "u", "c", process=True)
    assert predictor.predictions_for("u", matrix_label="m") == ["é", "b"]
    predictor.delete_item("b")
    assert predictor.similarities_for("é") == ["c"]
    assert predictor.sets_for("é") == ["s", "t"]
    assert predictor.all_items() == ["c", "é"]
    predictor.clean()
    assert predictor.all_items() == []


def run_before_first_write(monkeypatch, callback):
    write_fields = WriteLease.write_fields

    def write_after_callback(*arguments):
        monkeypatch.setattr(WriteLease, "write_fields", write_fields)
        callback()
        write_fields(*arguments)

    monkeypatch.setattr(WriteLease, "write_fields", write_after_callback)


def run_in_child_process(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_client_that_decodes_replies_works(server, protocol):
    with redis.Redis.from_url(server.url, decode_responses=True, protocol=protocol) as client:
        assert_predictor_contract(Predictor(client, matrices=MATRICES))


def test_a_cluster_works(server):
    with start_redis_server("--cluster-enabled", "yes", "--cluster-port", str(find_free_port())) as node:
        node.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        while node.client.execute_command("CLUSTER INFO")["cluster_state"] != "ok":
            time.sleep(0.05)
        with Predictor(node.url.replace("redis", "redis+cluster"), "{}", matrices=MATRICES, prefix="}") as predictor:
            assert_predictor_contract(predictor)


def test_every_command_is_idempotent(client):
    class DuplicatingExecutor(RedisExecutor):
        def send(self, commands):
            replies = super().send(commands)
            super().send(commands)
            return replies

    assert_predictor_contract(Predictor(DuplicatingExecutor(client), matrices=MATRICES))


def test_long_rows_are_split_into_chunks_that_are_deleted_with_them(client, make_predictor):
    predictor = make_predictor(3)
    set_ids = sorted(f"{index}-{'x' * 100}" for index in range(200))
    predictor.add_pairs(
        "m", [*(("crawler", index) for index in range(700)), *((set_id, "hit") for set_id in set_ids), (set_ids[0], 0)]
    )
    predictor.add_to_matrix("m", "crawler", 5)
    predictor.process()
    assert predictor.items_for("m", "crawler") == sorted(map(str, range(700)))
    assert predictor.sets_for("hit") == set_ids
    assert (
        predictor.similarities_for(1)
        == predictor.predictions_for(set_ids[0], matrix_label="m", limit=3)
        == ["99", "98", "97"]
    )
    assert predictor.predictions_for("crawler", matrix_label="m") == []
    assert max(len(chunk) for key in ("members:m", "sets:m") for chunk in client.hvals(KEY_PREFIX + key)) <= 2052
    predictor.delete_set("m", "crawler")
    predictor.delete_item("hit")
    predictor.delete_item(0)
    assert not client.exists(*(KEY_PREFIX + key for key in ("members:m", "sets:m", "degrees:m", "lists", "removals")))


def test_one_script_splits_a_bounded_number_of_rows(server):
    predictor = Predictor(server.url, "core", matrices=MATRICES)
    set_ids = range(20)
    predictor.add_pairs("m", ((set_id, item) for set_id in set_ids for item in range(513)))
    assert server.client.hvals(KEY_PREFIX + "members:m").count(b"+") == 1
    predictor.add_pairs("m", ((set_id, item) for set_id in set_ids for item in range(513, 700)))
    assert server.client.hvals(KEY_PREFIX + "members:m").count(b"+") == len(set_ids)
    assert all(len(predictor.items_for("m", set_id)) == 700 for set_id in set_ids)


@pytest.mark.parametrize("size", [5, 9, 22])
def test_a_list_longer_than_a_chunk_is_read_completely(make_predictor, monkeypatch, size):
    monkeypatch.setattr(list_store, "CHUNK_BYTES", 32)
    letters = [chr(ord("a") + index) for index in range(size)]
    predictor = make_predictor(None, s=letters, t="a")
    assert predictor.similarities_for("a") == predictor.predictions_for("t", matrix_label="m") == letters[:0:-1]
    predictor.delete_item("b")
    assert predictor.similarities_for("a") == letters[:1:-1]


def test_reads_of_long_lists_are_bounded_in_bytes(client, monkeypatch):
    predictor = Predictor(client, matrices=MATRICES, limit=None)
    predictor.add_pairs(
        "m", [*(("all", index) for index in range(600)), *(("some", index) for index in range(90))], process=True
    )
    sizes = []
    send = RedisExecutor.send

    def send_and_record_size(executor, commands):
        replies = send(executor, commands)
        sizes.append(sum(len(value) for value in replies[0] if isinstance(value, bytes)))
        return replies

    reader = Predictor(client, matrices=MATRICES)
    with monkeypatch.context() as patch:
        patch.setattr(RedisExecutor, "send", send_and_record_size)
        patch.setattr(list_store, "MAX_BYTES_PER_READ", list_store.MAX_BYTES_PER_SCRIPT)
        assert reader.predictions_for("some", matrix_label="m", limit=1) == ["99"]
        assert reader.predictions_for(item_set=range(599)) == ["599"]
    assert list_store.MAX_BYTES_PER_SCRIPT / 2 < max(sizes) <= list_store.MAX_BYTES_PER_SCRIPT
    predictor.limit = 3
    predictor.ensure_similarity_limit_is_obeyed()
    assert client.hget("feedloom-predictor:{default}:catalogue", "longest") == b"3"


def test_a_reader_sees_what_another_instance_writes(make_predictor):
    reader = make_predictor(s="ab")
    assert reader.similarities_for("c") == []
    make_predictor(s="c")
    assert reader.similarities_for("c") == ["b", "a"]


def test_a_flush_invalidates_cached_ids(client, make_predictor):
    reader = make_predictor(s="abc")
    assert reader.similarities_for("a") == ["c", "b"]
    client.flushall()
    make_predictor(s="xac")  # as many items, and the same last one
    assert reader.similarities_for("a") == ["x", "c"]


def test_a_restore_invalidates_cached_ids(client, make_predictor):
    reader = make_predictor(s="ab")
    backup = {key: client.dump(key) for key in client.scan_iter()}
    make_predictor(s="c")
    assert reader.predictions_for(item_set="a") == ["c", "b"]
    client.flushall()
    for key, value in backup.items():
        client.restore(key, 0, value)
    make_predictor(s="de")
    assert reader.predictions_for(item_set="a") == ["e", "d", "b"]


def test_the_id_cache_is_bounded(make_predictor, monkeypatch):
    monkeypatch.setattr(id_store, "MAX_CACHED_IDS", 3)
    predictor = make_predictor(s="ab", t="cde", u="fghijk")
    for item, expected in [("a", "b"), ("c", "ed"), ("f", "kjihg"), ("d", "ec")] * 2:
        assert predictor.similarities_for(item) == predictor.predictions_for(item_set=item) == list(expected)


def test_the_id_table_stays_sorted_as_items_are_added(make_predictor, monkeypatch):
    monkeypatch.setattr(id_store, "MIN_RESULT_SIZE_FOR_ID_TABLE", 2)
    predictor = make_predictor()
    items = []
    for item in "mzaéq\0b":
        predictor.add_to_matrix("m", "s", item)
        items.append(item)
        for _ in range(2):
            assert predictor.predictions_for(item_set=[], boost={"m": "s"}) == sorted(items, reverse=True)


def test_a_newer_format_is_rejected(client, make_predictor):
    predictor = make_predictor(s="ab")
    client.hset(KEY_PREFIX + "catalogue", "format", 99)
    for function in (
        lambda: predictor.similarities_for("a"),
        lambda: predictor.add_item("c"),
        predictor.process,
        predictor.clean,
    ):
        with pytest.raises(StorageError, match="storage format 99"):
            function()
    assert client.scard(KEY_PREFIX + "items") == 2


def test_writes_during_processing_are_not_lost(make_predictor, monkeypatch):
    predictor = make_predictor(s="abc")
    futures = []

    def change_sets():
        predictor.delete_item("b", process=False)
        predictor.add_to_matrix("m", "s", "d")
        futures.append(pool.submit(predictor.process_items, "d"))

    with ThreadPoolExecutor(1) as pool:
        run_before_first_write(monkeypatch, change_sets)
        predictor.process()
        futures[0].result()
    assert predictor.similarities_for("a") == ["d", "c"]


def test_a_stalled_process_cannot_overwrite_newer_lists(client, make_predictor, monkeypatch):
    predictor = make_predictor(s="ab")

    def take_over_lease():
        client.delete(KEY_PREFIX + "lease")
        make_predictor(s="c")

    run_before_first_write(monkeypatch, take_over_lease)
    predictor.process()
    assert predictor.similarities_for("a") == ["c", "b"]


def test_a_clean_during_processing_leaves_no_lists(client, make_predictor, monkeypatch):
    predictor = make_predictor(s="ab")
    run_before_first_write(monkeypatch, predictor.clean)
    predictor.process()
    assert not client.exists(KEY_PREFIX + "lists")


@ignore_fork_warning
def test_a_killed_process_leaves_complete_lists_and_the_next_one_finishes(server, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_TTL_SECONDS", 0.5)
    monkeypatch.setattr(list_store, "MAX_LISTS_PER_WRITE", 2)
    predictor = Predictor(server.url, matrices=MATRICES)
    predictor.add_to_matrix("m", "s", *"abcdef", process=True)
    predictor.add_to_matrix("m", "s", "g")

    def exit_after_first_batch():
        write_fields = WriteLease.write_fields

        def write_and_exit(*arguments):
            write_fields(*arguments)
            os._exit(9)

        WriteLease.write_fields = write_and_exit
        predictor.process()

    assert run_in_child_process(exit_after_first_batch) == 9
    actual = {"".join(sorted([item, *predictor.similarities_for(item)])) for item in "abcdef"}
    assert actual == {"abcdef", "abcdefg"}
    predictor.process()
    assert {len(predictor.similarities_for(item)) for item in "abcdefg"} == {6}


@ignore_fork_warning
def test_a_forked_child_builds_on_threads_after_its_parent_has(server):
    predictor = Predictor(server.url, matrices=MATRICES)
    predictor.add_pairs("m", ((index % 10, index) for index in range(3000)), process=True)
    predictor.add_to_matrix("m", 0, "new")
    assert run_in_child_process(predictor.process) == 0
    assert predictor.similarities_for(0, limit=1) == ["new"]


def test_threads_share_one_predictor_while_items_are_added(client):
    predictor = Predictor(client, matrices=MATRICES)

    def add_and_read_items(worker):
        for index in range(40):
            predictor.add_to_matrix("m", worker, f"{worker}-{index:02}")
            assert predictor.items_for("m", worker) == [f"{worker}-{earlier:02}" for earlier in range(index + 1)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_and_read_items, range(4)))
