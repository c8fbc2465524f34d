"""SIMD, bit and prefetch operations that numba does not expose. LLVM implements them on every architecture.

Only kernels can call these functions.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANE_COUNT = 64


@intrinsic  # type: ignore[untyped-decorator]
def compare_lanes_at_least(_typing_context: Any, values: Any, start: Any, threshold: Any) -> Any:
    """Return an int64 mask whose bit i is `values[start + i] >= threshold`, for each i below `LANE_COUNT`.

    `values` is a contiguous array of unsigned integers, with at least `start + LANE_COUNT` elements.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(values)(context, builder, arguments[0]).data
        lane_type = context.get_value_type(values.dtype)
        vector_type = ir.VectorType(lane_type, LANE_COUNT)
        shuffle_mask_type = ir.VectorType(ir.IntType(32), LANE_COUNT)
        block = builder.load(builder.bitcast(builder.gep(data, [arguments[1]]), vector_type.as_pointer()), align=1)
        scalar = builder.trunc(arguments[2], lane_type)
        first_lane = builder.insert_element(vector_type(ir.Undefined), scalar, ir.IntType(32)(0))
        thresholds = builder.shuffle_vector(first_lane, first_lane, shuffle_mask_type(None))
        return builder.bitcast(builder.icmp_unsigned(">=", block, thresholds), ir.IntType(LANE_COUNT))

    return types.int64(values, types.int64, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def count_trailing_zeros(_typing_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of the int64 `word`, which must not be zero."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def count_leading_zeros(_typing_context: Any, word: Any) -> Any:
    """Return the number of zero bits above the highest set bit of the uint64 `word`, or 64 if `word` is zero."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], ir.IntType(1)(0))

    return types.uint64(types.uint64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def count_set_bits(_typing_context: Any, word: Any) -> Any:
    """Return the number of set bits in the int64 `word`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def bitcast_to_int32(_typing_context: Any, value: Any) -> Any:
    """Return the bit pattern of the float32 `value`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32))

    return types.int32(types.float32), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def bitcast_to_float32(_typing_context: Any, bits: Any) -> Any:
    """Return the float32 whose bit pattern is the int32 `bits`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_element(_typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading element `index` of the contiguous `array` into the CPU cache. An out-of-bounds `index` is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(data, [context.cast(builder, arguments[1], signature.args[1], types.intp)])
        int32 = ir.IntType(32)
        pointer_type = ir.IntType(8).as_pointer()
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        name = "llvm.prefetch.p0"
        function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
        # The constants select a read, the highest temporal locality and the data cache.
        builder.call(function, [builder.bitcast(address, pointer_type), int32(0), int32(3), int32(1)])

    return types.void(array, index), generate_code
