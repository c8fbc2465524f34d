"""Look-ups that include removed and unlisted items, which are absent from the posting lists that feeds scan."""

from bisect import bisect
from copy import copy

import numpy as np

from feedloom.index.catalogue import Catalogue
from feedloom.index.catalogue_arrays import ALL_ITEMS_GROUP
from feedloom.kernels.types import Rows
from feedloom.storage.keys import hash_author_ids


def find_authored_rows(catalogue: Catalogue, author: str) -> Rows:
    """Return the rows of the removed items of `author` and then of the others, each oldest first."""
    keys = hash_author_ids([author])
    return catalogue.get_members(catalogue.group_index.find(np.concatenate([~keys, keys])))


def list_item_rows(catalogue: Catalogue) -> Rows:
    """Return the rows of the servable items, newest first, and then those of the others that are not erased."""
    posted_rows = catalogue.get_members(ALL_ITEMS_GROUP)[::-1]
    is_unposted = catalogue.items["group_count"] > 0
    is_unposted[posted_rows] = False
    return np.concatenate([posted_rows, np.flatnonzero(is_unposted)[::-1].astype(np.int32)])


def copy_with_posted_row(catalogue: Catalogue, row: int) -> Catalogue:
    """Return a read-only copy of `catalogue` in which the posting list of each group of `row` contains it."""
    items = catalogue.items
    item = items[row]
    group_lists = catalogue.group_lists.copy()
    postings = [catalogue.postings]
    for group in catalogue.memberships[item["membership_offset"] :][: item["group_count"]].tolist():
        rows = catalogue.get_members(np.array([group], np.int32))
        if row not in rows:
            position = bisect(
                rows, (item["created"], item["key"]), key=lambda r: (items[r]["created"], items[r]["key"])
            )
            group_lists["start"][group] = sum(map(len, postings))
            group_lists["count"][group] = len(rows) + 1
            postings.append(np.insert(rows, position, row))
    result = copy(catalogue)
    result.group_lists = group_lists
    result.postings = np.concatenate(postings)
    result.arrays = catalogue.arrays._replace(group_lists=result.group_lists, postings=result.postings)
    return result
