"""Derives request states in which given items may, or may not, be served to the user again."""

import numpy as np

from feedloom.filtering.key_flags import IS_ACTED, IS_HELD, add_key_flags
from feedloom.filtering.request_state import REQUEST_STATE, RequestState, copy_request_state
from feedloom.kernels.hash_table import find_slot
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import INT64_ARRAY, Keys

_FLAGS_COLUMN = 1  # of the table of key flags


@compile_kernel(REQUEST_STATE, INT64_ARRAY)
def hold_items(request_state: RequestState, keys: Keys) -> RequestState:
    """Return a copy of `request_state` in which the items with `keys`, and their reposts, are HELD."""
    eligibility = request_state.eligibility
    key_flags = add_key_flags(eligibility.key_flags, keys, np.full(len(keys), IS_HELD))
    return copy_request_state(request_state, key_flags, eligibility.bounds.exempt_row)


@compile_kernel(REQUEST_STATE, INT64_ARRAY)
def allow_repeats(request_state: RequestState, keys: Keys) -> RequestState:
    """Return a copy of `request_state` in which the items with `keys` are not ACTED."""
    eligibility = request_state.eligibility
    key_flags = eligibility.key_flags.copy()
    for key in keys:
        key_flags[find_slot(eligibility.key_flags, key), _FLAGS_COLUMN] &= ~IS_ACTED
    key_flags = add_key_flags(key_flags, keys[:0], keys[:0])  # rehash, because a slot without flags is free
    return copy_request_state(request_state, key_flags, eligibility.bounds.exempt_row)
