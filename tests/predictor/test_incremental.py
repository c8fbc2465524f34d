"""After any sequence of changes, the stored lists equal brute force."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedloom import Matrix, Predictor
from feedloom.predictor import update
from tests.similarity import brute_force

ITEMS = ["9", "10", "Z", "a", "b", "é", "a:b"]
ITEM_IDS = st.sampled_from(ITEMS)
SET_IDS = st.sampled_from("stuv")
MATRIX_NAMES = st.sampled_from("mmn")
ADDITIONS = st.tuples(st.just("add_to_matrix"), MATRIX_NAMES, SET_IDS, st.lists(ITEM_IDS, min_size=1, max_size=5))
CHANGES = st.one_of(
    ADDITIONS,
    st.tuples(st.just("delete_pair_from_matrix"), MATRIX_NAMES, SET_IDS, ITEM_IDS),
    st.tuples(st.just("delete_from_matrix"), MATRIX_NAMES, ITEM_IDS),
    st.tuples(st.just("delete_set"), MATRIX_NAMES, SET_IDS),
    st.tuples(st.just("delete_item"), ITEM_IDS),
)
MATRICES = st.builds(
    Matrix,
    weight=st.sampled_from([1, 2.5, -0.25]),
    measure=st.sampled_from(["jaccard", "sorensen", "cosine", "union"]),
    min_common=st.sampled_from([1, 1, 1, 2]),
    max_set_size=st.sampled_from([None, None, None, 3]),
)
LIMITS = st.sampled_from([1, 2, 3, None])
UNIQUE_NAMES = map(str, itertools.count())
# Which fields of a (matrix, set id, item id) triple each method's arguments give.
DELETE_FIELDS = {
    "delete_pair_from_matrix": (0, 1, 2),
    "delete_from_matrix": (0, 2),
    "delete_set": (0, 1),
    "delete_item": (2,),
}


class ReferenceModel:
    """A Predictor, and the same pairs in a Python set."""

    def __init__(self, client, matrices, limit):
        matrices = dict(zip("mn", matrices, strict=True))
        self.predictor = Predictor(client, next(UNIQUE_NAMES), matrices=matrices, limit=limit)
        self.triples = set()

    def apply_change(self, method, *arguments, process):
        getattr(self.predictor, method)(*arguments, process=process)
        if method == "add_to_matrix":
            self.triples |= {(*arguments[:2], item) for item in arguments[2]}
        else:
            fields = DELETE_FIELDS[method]
            self.triples = {triple for triple in self.triples if tuple(triple[field] for field in fields) != arguments}

    def assert_lists_are_exact(self):
        sets = {label: defaultdict(set) for label in "mn"}
        for label, set_id, item in self.triples:
            sets[label][set_id].add(item)
        matrices = [(self.predictor.matrices[label], list(sets[label].values())) for label in "mn"]
        for item in ITEMS:
            expected = brute_force.compute_top_k(matrices, item, ITEMS, self.predictor.limit)
            assert self.predictor.similarities_for(item, with_scores=True) == expected


def make_processed_model(client, matrices, limit, additions):
    model = ReferenceModel(client, matrices, limit)
    for addition in additions:
        model.apply_change(*addition, process=False)
    model.predictor.process()
    return model


@settings(max_examples=50)
@given(
    st.tuples(MATRICES, MATRICES), LIMITS, st.lists(ADDITIONS, min_size=4, max_size=8), st.lists(CHANGES, max_size=8)
)
def test_lists_are_exact_after_every_processed_change(client, matrices, limit, additions, changes):
    model = make_processed_model(client, matrices, limit, additions)
    for change in changes:
        model.apply_change(*change, process=True)
        model.assert_lists_are_exact()


@settings(max_examples=50)
@given(
    st.tuples(MATRICES, MATRICES),
    LIMITS,
    st.lists(ADDITIONS, min_size=4, max_size=8),
    st.lists(st.tuples(CHANGES, st.booleans()), max_size=8),
    st.randoms(use_true_random=False),
)
def test_changes_may_be_processed_late_and_in_any_order(client, matrices, limit, additions, changes, random):
    model = make_processed_model(client, matrices, limit, additions)
    unprocessed = set()
    for change, process in changes:
        model.apply_change(*change, process=process)
        if change[0] == "add_to_matrix" and not process:
            unprocessed.update(change[3])
    for item in random.sample(sorted(unprocessed), len(unprocessed)):
        model.predictor.process_items(item)
    model.predictor.process_items()
    model.assert_lists_are_exact()


@pytest.mark.parametrize("limit", [5, None])
def test_many_incremental_updates_equal_a_rebuild(server, monkeypatch, limit):
    monkeypatch.setattr(update, "LIST_BATCH_SIZE", 16)
    rng = np.random.default_rng(0)
    predictor = Predictor(server.url, matrices={"users": Matrix(3), "tags": Matrix(measure="cosine")}, limit=limit)
    predictor.process()
    with monkeypatch.context() as patch:
        patch.delattr(update.SimilarityUpdater, "_rebuild_all")
        for _ in range(400):
            pair = ("tags", rng.integers(8)) if rng.random() < 0.2 else ("users", rng.integers(30))
            if rng.random() < 0.25 and (members := predictor.items_for(*pair)):
                predictor.delete_pair_from_matrix(*pair, rng.choice(members))
            else:
                predictor.add_to_matrix(*pair, rng.integers(60), process=True)
    incremental_lists = [predictor.similarities_for(item, with_scores=True) for item in range(60)]
    predictor.process()
    assert incremental_lists == [predictor.similarities_for(item, with_scores=True) for item in range(60)]


def test_the_cost_of_a_change_is_independent_of_unrelated_data(server):
    def measure_network_bytes(name, pair_count):
        predictor = Predictor(server.url, name, matrices={"users": Matrix()})
        predictor.add_pairs("users", ((index // 4, index) for index in range(pair_count)), process=True)
        server.client.config_resetstat()
        predictor.add_to_matrix("users", 0, 5, process=True)
        stats = server.client.info("stats")
        return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]

    assert measure_network_bytes("large", 8000) < 1.2 * measure_network_bytes("small", 8)


def test_a_change_to_most_items_becomes_a_rebuild(client):
    predictor = Predictor(client, matrices={"users": Matrix()}, limit=2)
    predictor.process()
    predictor.add_to_matrix("users", "ann", [f"{index:03}" for index in range(300)], process=True)
    assert predictor.similarities_for("299") == ["298", "297"]
    predictor.delete_set("users", "ann")
    assert predictor.similarities_for("299") == []
