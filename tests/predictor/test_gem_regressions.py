"""Inputs on which the Ruby gem returns a wrong result, loses data or fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from feedloom import ConfigError, InputError, Matrix, Predictor, StorageError
from feedloom.storage.executor import RedisExecutor

MATRICES = {"m": Matrix()}


def get_rounded_neighbours(predictor, item):
    return [(other, round(score, 3)) for other, score in predictor.similarities_for(item, with_scores=True)]


def test_rescoring_an_entry_of_a_full_list_evicts_no_entry(make_predictor):
    predictor = make_predictor(2, s1="123", s2="13")
    predictor.process_items("3")
    assert get_rounded_neighbours(predictor, "1") == [("3", 1), ("2", 0.5)]


def test_a_score_in_a_full_list_can_decrease(make_predictor):
    predictor = make_predictor(1, s1="ab")
    predictor.add_to_matrix("m", "s2", "a", process=True)
    assert (
        get_rounded_neighbours(predictor, "a")
        == get_rounded_neighbours(make_predictor(1, name="other", s1="ab", s2="a"), "a")
        == [("b", 0.5)]
    )


def test_a_list_is_backfilled_when_a_score_decreases(make_predictor):
    predictor = make_predictor(1, s1="abc", s2="ab")
    for name in "xyz":
        predictor.add_to_matrix("m", name, "b", process=True)
    assert get_rounded_neighbours(predictor, "a") == [("c", 0.5)]


def test_a_list_is_backfilled_after_a_delete(make_predictor):
    predictor = make_predictor(1, s1="abc", s2="ab")
    predictor.delete_item("b")
    assert get_rounded_neighbours(predictor, "a") == [("c", 0.5)]


def test_processing_an_item_once_is_enough(make_predictor):
    predictor = make_predictor(1, s1="123", s2="13")
    predictor.add_pairs("m", [(name, 3) for name in "xyz"])
    predictor.process_items(1)
    assert get_rounded_neighbours(predictor, 1) == [("2", 0.5)]


@pytest.mark.parametrize("order", ["bc", "cb"])
def test_insertion_order_does_not_break_a_tie_at_the_limit(make_predictor, order):
    predictor = make_predictor(1, s="a")
    for item in order:
        predictor.add_to_matrix("m", "s", item, process=True)
    assert predictor.similarities_for("a") == ["c"]


def test_process_drops_pairs_that_stopped_being_related(make_predictor):
    predictor = make_predictor(s="ab")
    predictor.delete_pair_from_matrix("m", "s", "b", process=False)
    assert get_rounded_neighbours(predictor, "a") == [("b", 1)]
    predictor.process()
    assert get_rounded_neighbours(predictor, "a") == get_rounded_neighbours(predictor, "b") == []


def test_union_rescores_the_whole_set_on_an_add(make_predictor):
    predictor = make_predictor(measure="union", s="ab")
    predictor.add_to_matrix("m", "s", "c", process=True)
    assert get_rounded_neighbours(predictor, "a") == [("c", 0.333), ("b", 0.333)]


def test_union_keeps_its_measure_on_a_delete(make_predictor):
    predictor = make_predictor(measure="union", s1="abc", s2="ab")
    predictor.delete_pair_from_matrix("m", "s2", "b")
    assert get_rounded_neighbours(predictor, "a") == [("c", 0.333), ("b", 0.333)]


def test_union_without_a_limit_rescores_the_other_members_on_a_delete(make_predictor):
    predictor = make_predictor(None, "union", s="abc")
    predictor.delete_item("c")
    assert get_rounded_neighbours(predictor, "a") == [("b", 0.5)]


def test_a_page_with_limit_zero_is_empty(make_predictor):
    predictor = make_predictor(s="abcd")
    assert (
        predictor.similarities_for("a", limit=0) == predictor.predictions_for(item_set=["a"], offset=1, limit=0) == []
    )


def test_a_repeated_input_counts_once(make_predictor):
    assert make_predictor(s="abc").predictions_for(item_set=["a", "a"], with_scores=True) == [("c", 1), ("b", 1)]


def test_an_empty_on_allows_nothing(make_predictor):
    assert make_predictor(s="abc").predictions_for(item_set=["a"], on=[]) == []


def test_inputs_and_exclusions_accept_any_iterable(make_predictor):
    predictor = make_predictor(s="abcd")
    assert predictor.predictions_for(item_set={"a", "b"}, exclusion_set=iter({"d"}), with_scores=True) == [("c", 2)]


def test_a_limit_of_zero_keeps_no_neighbour(make_predictor):
    predictor = make_predictor(0, s="abc")
    predictor.add_to_matrix("m", "s", "d", process=True)
    assert get_rounded_neighbours(predictor, "a") == get_rounded_neighbours(predictor, "d") == []


@pytest.mark.parametrize("set_id", [None, ["s"], "", 1.5])
def test_a_set_id_must_be_an_id(make_predictor, set_id):
    with pytest.raises(InputError, match=r"^set "):
        make_predictor().add_to_matrix("m", set_id, "a", "b")


def test_tenants_do_not_leak_into_each_other(client):
    pending_tenants = []
    predictor = Predictor(client, matrices=MATRICES, prefix=("app", pending_tenants.pop))
    for tenant, item in (("A", "a1"), ("B", "b1"), ("A", "a2")):
        pending_tenants.append(tenant)
        predictor.add_to_matrix("m", "s", item, process=True)
    pending_tenants += ["A", "B", "A"]
    assert (predictor.all_items(), predictor.all_items(), predictor.similarities_for("a1")) == (
        ["a1", "a2"],
        ["b1"],
        ["a2"],
    )


def test_the_applications_own_keys_are_neither_read_nor_changed(client, make_predictor):
    client.set("temp", "x")
    client.set("temp2", "x")
    client.sadd("1", "junk")
    predictor = make_predictor(s="ab")
    assert predictor.similarities_for("a") == predictor.predictions_for(item_set="a", on="b") == ["b"]
    predictor.clean()
    assert sorted(client.scan_iter()) == [b"1", b"temp", b"temp2"]


@pytest.mark.parametrize(
    ("cleaned", "untouched"),
    [
        ((None, "Shop"), (None, "Shop::Books")),
        (("shop[1]", "x"), ("shop1", "x")),
        (("a", "b"), (None, "a:b")),
        ((None, "a"), ("a", "a")),
        ((None, "a"), (None, "a}:members:{")),
    ],
)
def test_clean_erases_its_own_data_only(client, cleaned, untouched):
    predictors = [Predictor(client, name, matrices=MATRICES, prefix=prefix) for prefix, name in (cleaned, untouched)]
    for predictor in predictors:
        predictor.add_to_matrix("m", "s", "a", "b", process=True)
    predictors[0].clean()
    assert [predictor.similarities_for("a") for predictor in predictors] == [[], ["b"]]


def test_names_that_look_like_keys_do_not_collide(client):
    predictor = Predictor(client, matrices=dict.fromkeys(["similarities", "lists", "members:lists"], Matrix()))
    for matrix in predictor.matrices:
        predictor.add_to_matrix(matrix, "x", "items:x", "+", "\0ÿ", process=True)
    assert get_rounded_neighbours(predictor, "+") == [("items:x", 3), ("\0ÿ", 3)]


def test_concurrent_writers_leave_exact_lists(client):
    def write_pairs(worker):
        predictor = Predictor(client, matrices=MATRICES, limit=5)
        for index in range(10):
            predictor.add_to_matrix("m", (index + worker) % 3, 10 * worker + index, index, process=True)
            if index % 4 == 3:
                predictor.delete_item(10 * worker + index - 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_pairs, range(4)))
    predictor = Predictor(client, matrices=MATRICES, limit=5)
    actual = [get_rounded_neighbours(predictor, item) for item in range(40)]
    predictor.process()
    assert actual == [get_rounded_neighbours(predictor, item) for item in range(40)]
    assert max(map(len, actual)) == 5


def test_a_failed_add_leaves_each_pair_in_both_directions_or_neither(make_predictor, monkeypatch):
    def send_then_fail(executor, commands, send=RedisExecutor.send):
        send(executor, commands)
        monkeypatch.undo()
        raise StorageError("lost")

    predictor = make_predictor()
    monkeypatch.setattr(RedisExecutor, "send", send_then_fail)
    with pytest.raises(StorageError):
        predictor.add_to_matrix("m", "s", range(200))
    written = predictor.items_for("m", "s")
    assert written == sorted(str(index) for index in range(200) if predictor.sets_for(index))
    assert 0 < len(written) < 200


def test_an_item_may_be_in_very_many_sets(server):
    predictor = Predictor(server.url, matrices=MATRICES)
    predictor.add_to_matrix("m", 0, "b", process=True)
    predictor.add_pairs("m", ((index, "a") for index in range(10_000)), process=True)
    assert predictor.similarities_for("b", with_scores=True) == [("a", pytest.approx(1e-4))]


def test_flushed_scripts_are_loaded_again(client, make_predictor):
    predictor = make_predictor(s="ab")
    client.script_flush()
    predictor.add_to_matrix("m", "t", "a", process=True)
    assert predictor.predictions_for("t", matrix_label="m") == ["b"]


def test_the_default_boost_weight_is_one(make_predictor):
    boost = {"m": {"values": ["s"]}}
    assert make_predictor(s="ab").predictions_for(item_set=[], boost=boost, with_scores=True) == [("b", 1), ("a", 1)]


def test_reads_work_when_redis_is_out_of_memory(server):
    predictor = Predictor(server.url, matrices=MATRICES)
    predictor.add_pairs("m", [("s", "a"), ("s", "b"), ("t", "a")], process=True)
    server.client.config_set("maxmemory", 1)
    try:
        assert predictor.similarities_for("a") == predictor.predictions_for("t", matrix_label="m", on=["b"]) == ["b"]
        with pytest.raises(StorageError, match="maxmemory"):
            predictor.add_to_matrix("m", "s", "c")
    finally:
        server.client.config_set("maxmemory", 0)


def test_an_unknown_matrix_is_rejected_by_name(client):
    with pytest.raises(InputError, match="no matrix 'user'; did you mean 'users'"):
        Predictor(client, matrices={"users": Matrix()}).add_to_matrix("user", "s", "a")


@pytest.mark.parametrize("options", [{"measure": "jacard"}, {"technique": "lua"}, {"weight": float("nan")}])
def test_an_invalid_matrix_option_is_rejected_on_construction(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Matrix(**options)


def test_process_obeys_a_lowered_limit(make_predictor):
    predictor = make_predictor(s="abcd")
    predictor.limit = 1
    predictor.process()
    assert predictor.similarities_for("a") == ["d"]
