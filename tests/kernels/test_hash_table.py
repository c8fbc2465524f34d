import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from feedloom.kernels.hash_table import (
    assign_index,
    contains_member,
    create_hash_table,
    create_index_set,
    find_indices,
    find_or_insert,
)

# Multiples of 1024 all start their probe at slot 0.
KEYS = st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3).map(lambda n: n * 1024)


@given(st.lists(KEYS), st.lists(KEYS))
def test_a_hash_table_assigns_the_same_indices_as_a_dict(keys, other_keys):
    table = create_hash_table(len(keys))
    expected = {}
    for key in keys:
        assert assign_index(table, key, len(expected)) == expected.setdefault(key, len(expected))
    queries = keys + other_keys
    assert find_indices(table, np.array(queries, np.int64)).tolist() == [expected.get(key, -1) for key in queries]


@given(st.lists(st.integers(0, 50)))
def test_an_index_set_assigns_positions_in_insertion_order(values):
    index_set = create_index_set(len(values))
    members = np.empty(len(values) + 1, np.int32)
    expected = {}
    for value in values:
        assert find_or_insert(index_set, members, len(expected), value) == expected.setdefault(value, len(expected))
    assert [value for value in range(52) if contains_member(index_set, members, value)] == sorted(expected)
