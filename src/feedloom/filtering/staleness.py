"""The age beyond which an item is too old to get a reserved position. It scales with the dataset."""

from feedloom.filtering.request_state import REQUEST_STATE, RequestState
from feedloom.index.catalogue_arrays import count_existing
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import FLOAT

_MIN_STALE_AGE = 30 * 86400.0  # seconds
_STALE_AGE_FACTOR = 10
_MAX_RECENT_COUNT = 100


@compile_kernel(REQUEST_STATE, FLOAT, checked=False)
def compute_stale_time(request_state: RequestState, evidence: float) -> float:
    """Return the creation time, in Unix seconds, before which an item is stale. `evidence` is the profile's.

    The reference age is the profile's `typical_age`, or that of the newest items if the catalogue rarely changes. Until
    the profile is measured, it is the median age of the catalogue.
    """
    eligibility = request_state.eligibility
    now: float = eligibility.bounds.now
    all_items = eligibility.group_lists[0]
    item_count = count_existing(eligibility.items, eligibility.postings, all_items, now)
    reference_age: float = request_state.lookup.typical_age
    if item_count:
        newer_count = min(item_count // 10, _MAX_RECENT_COUNT) if evidence >= 1 else item_count // 2
        row = eligibility.postings[all_items.start + item_count - 1 - newer_count]
        reference_age = max(reference_age, now - eligibility.items[row].created)
    return now - max(_STALE_AGE_FACTOR * reference_age, _MIN_STALE_AGE)
