"""Type checks, shared machine code, reference counting and bit intrinsics, which depend on numba's version."""

import numba
import numpy as np
import pytest

from feedloom.kernels import jit
from feedloom.kernels.hash_table import compute_slot_count
from feedloom.kernels.numba_internals import compile_entry_point
from feedloom.kernels.simd import count_leading_zeros, prefetch_element
from feedloom.kernels.types import INT, INT64_ARRAY


def get_first(values):
    return values[0]


def test_the_entry_point_skips_the_type_check_that_the_dispatcher_makes():
    dispatcher = numba.njit(get_first)
    entry_point = compile_entry_point(dispatcher, (INT64_ARRAY,))
    same_width_array = np.array([2**64 - 1], np.uint64)
    assert entry_point(same_width_array) == -1
    with pytest.raises(TypeError, match="No matching definition"):
        dispatcher(same_width_array)


def test_a_kernel_can_call_an_entry_point():
    dispatcher = numba.njit(get_first)
    entry_point = compile_entry_point(dispatcher, (INT64_ARRAY,))
    assert numba.njit(lambda values: entry_point(values) + 1)(np.array([4])) == 5


def test_a_caller_declares_a_kernel_instead_of_compiling_a_copy():
    caller = numba.njit(lambda entry_count: compute_slot_count(entry_count))
    assert caller(100) == 256
    lines = [line for line in caller.inspect_llvm((INT,)).splitlines() if "compute_slot_count" in line]
    assert any(line.startswith("declare") for line in lines)
    assert not any(line.startswith("define") for line in lines)


def test_an_inline_kernel_counts_no_references():
    def select_array(first, second, use_first):
        return first if use_first else second

    def has_reference_counts(helper):
        helper.compile((INT64_ARRAY, INT64_ARRAY, numba.boolean))
        return "@NRT_incref(" in helper.inspect_llvm(helper.signatures[0])

    assert has_reference_counts(numba.njit(select_array))
    assert not has_reference_counts(jit.inline_kernel(select_array).get_dispatcher())


def test_a_helper_has_no_machine_code_but_later_callers_can_link_it():
    helper = jit.inline_kernel(get_first)
    dispatcher = numba.njit(lambda values: helper(values) + np.zeros(3, np.int8).sum())
    assert compile_entry_point(dispatcher, (INT64_ARRAY,))(np.array([4])) == 4
    (result,) = helper.get_dispatcher().overloads.values()
    assert result.library.get_pointer_to_function(result.fndesc.mangled_name) == 0
    assert helper(np.array([5])) == 5
    other_dispatcher = numba.njit((INT64_ARRAY,))(lambda values: helper(values) + np.zeros(3, np.int8).sum())
    assert other_dispatcher(np.array([6])) == 6


def test_count_leading_zeros_matches_bit_length():
    count_zeros = numba.njit(lambda word: count_leading_zeros(word))
    for word in [0, 1, 2, 3, 2**31, 2**63 - 1, 2**63, 2**64 - 1]:
        assert count_zeros(np.uint64(word)) == 64 - word.bit_length()


def test_prefetching_out_of_bounds_has_no_effect():
    @numba.njit
    def prefetch_and_read(values, index):
        prefetch_element(values, index)
        prefetch_element(values, -index)
        return values[0]

    assert prefetch_and_read(np.array([7]), 2**50) == 7
