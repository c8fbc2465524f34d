"""A bitonic sorting network for uint32 values. It compares 16 pairs in a step and never branches on the data.

The steps are portable LLVM vector operations, written with numba's public `intrinsic` decorator. With a scalar radix
sort instead, a feed takes 8% more CPU time, measured as `numba_internals` describes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedloom.kernels.jit import inline_kernel

VECTOR_LENGTH = 16
_VECTOR_TYPE = ir.VectorType(ir.IntType(32), VECTOR_LENGTH)


def _emit_vector_address(context: Any, builder: Any, array_type: Any, array: Any, vector_index: Any) -> Any:
    """Emit code for a pointer to the vector that starts at `array[vector_index * VECTOR_LENGTH]`."""
    data = context.make_array(array_type)(context, builder, array).data
    offset = builder.mul(vector_index, vector_index.type(VECTOR_LENGTH))
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR_TYPE.as_pointer())


def _emit_min_max(builder: Any, first: Any, second: Any, lane_mask: int) -> tuple[Any, Any]:
    """Emit code for two vectors: the minimum and the maximum of `first[i]` and `second[i ^ lane_mask]`."""
    permutation = _VECTOR_TYPE([lane ^ lane_mask for lane in range(VECTOR_LENGTH)])
    permuted = builder.shuffle_vector(second, second, permutation)
    is_less = builder.icmp_unsigned("<", first, permuted)
    return builder.select(is_less, first, permuted), builder.select(is_less, permuted, first)


def _define_one_vector_step(*lane_masks: int) -> Any:
    """Return an intrinsic `(array, vector_index)` that orders lanes i and i ^ mask, for each mask in sequence."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_vector_address(context, builder, signature.args[0], *arguments)
        vector = builder.load(address, align=4)
        for lane_mask in lane_masks:
            minima, maxima = _emit_min_max(builder, vector, vector, lane_mask)
            # The higher lane of each pair takes the maximum.
            selection = [lane + VECTOR_LENGTH if lane > lane ^ lane_mask else lane for lane in range(VECTOR_LENGTH)]
            vector = builder.shuffle_vector(minima, maxima, _VECTOR_TYPE(selection))
        builder.store(vector, address, align=4)

    return intrinsic(lambda _typing_context, array, vector_index: (types.void(array, types.intp), generate_code))


def _define_two_vector_step(lane_mask: int) -> Any:
    """Return an intrinsic `(array, low, high)` that stores the minima of two vectors in `low`, the maxima in `high`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, low_index, high_index = arguments
        low_address = _emit_vector_address(context, builder, signature.args[0], array, low_index)
        high_address = _emit_vector_address(context, builder, signature.args[0], array, high_index)
        low_vector = builder.load(low_address, align=4)
        high_vector = builder.load(high_address, align=4)
        minima, maxima = _emit_min_max(builder, low_vector, high_vector, lane_mask)
        builder.store(minima, low_address, align=4)
        builder.store(maxima, high_address, align=4)

    return intrinsic(
        lambda _typing_context, array, low, high: (types.void(array, types.intp, types.intp), generate_code)
    )


_sort_lanes = _define_one_vector_step(1, 3, 1, 7, 2, 1, 15, 4, 2, 1)
_merge_lanes = _define_one_vector_step(8, 4, 2, 1)
_exchange_reversed_lanes = _define_two_vector_step(VECTOR_LENGTH - 1)
_exchange_matching_lanes = _define_two_vector_step(0)


@inline_kernel
def sort_uint32(values: Any, size: Any) -> None:
    """Sort the uint32 `values[:size]` in ascending order. The next `VECTOR_LENGTH` elements are overwritten."""
    for i in range(VECTOR_LENGTH):
        values[size + i] = 0xFFFFFFFF
    vector_count = (size + VECTOR_LENGTH - 1) // VECTOR_LENGTH
    for vector_index in range(vector_count):
        _sort_lanes(values, vector_index)
    run_length = 1  # vectors in each sorted run
    while run_length < vector_count:
        stride = run_length
        while stride:
            high = stride
            while high < vector_count:  # each vector index that has the bit `stride` set
                if stride == run_length:
                    _exchange_reversed_lanes(values, high ^ (2 * run_length - 1), high)
                else:
                    _exchange_matching_lanes(values, high ^ stride, high)
                high = (high + 1) | stride
            stride //= 2
        for vector_index in range(vector_count):
            _merge_lanes(values, vector_index)
        run_length *= 2
