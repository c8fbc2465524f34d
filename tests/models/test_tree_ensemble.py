import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedloom.models.model_file import Tree
from feedloom.models.tree_ensemble import TreeEnsemble

VALUES = [-np.inf, -1.0, 0.0, 0.1, 0.5, 3.0, np.inf, np.nan]
TABLE_ROWS = [2, 0, 1]


@st.composite
def draw_tree(draw):
    split_count = draw(st.integers(0, 12))
    thresholds = st.sampled_from([-1.0, -0.5, 0.0, 0.1, 0.3, 0.5, 3.0])
    splits = [draw(st.tuples(st.integers(0, index), st.integers(0, 2), thresholds)) for index in range(split_count)]
    return Tree(splits=splits, leaves=[float(draw(st.integers(-9, 9))) for _ in range(split_count + 1)])


def find_leaf_value(tree, features):
    leaf = 0
    for index, (parent, feature, threshold) in enumerate(tree.splits):
        if leaf == parent and features[TABLE_ROWS[feature]] > threshold:
            leaf = index + 1
    return tree.leaves[leaf]


@pytest.mark.parametrize("candidate_count", [1, 70])
@given(trees=st.lists(draw_tree(), max_size=4))
def test_scores_match_a_traversal_of_each_tree(candidate_count, trees):
    table = np.random.default_rng(0).choice(VALUES, (3, candidate_count)).astype(np.float32)
    expected = [sum(find_leaf_value(tree, features) for tree in trees) for features in table.T.tolist()]
    assert TreeEnsemble(trees, TABLE_ROWS).compute_scores(table).tolist() == expected
