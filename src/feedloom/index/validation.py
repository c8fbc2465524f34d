"""Validation of the arguments that plug-ins pass to `context` and to the objects that it exposes.

Kernels check neither types nor bounds, so every argument is converted here first. Each function raises InputError,
and returns a value that already has the required type without copying it.
"""

import math
from array import array
from collections.abc import Collection, MappingView
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from feedloom.errors import InputError, format_value
from feedloom.kernels.types import Keys, Rows, Scores
from feedloom.records import parse_id, parse_number

MAX_COUNT = 2**31 - 1  # rows are int32, so a larger limit selects nothing more
MAX_LAZY_LENGTH = 1 << 22  # for iterators, ranges and broadcast arrays, whose elements are not yet in memory
_MIN_HALF_LIFE_SECONDS = 1e-9  # keeps age / half_life finite
_IN_MEMORY_TYPES = (list, tuple, set, frozenset, dict, MappingView)
_INT32, _INT64, _FLOAT64 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float64)


def parse_count(value: Any, name: str) -> int:
    """Return a non-negative integer, clamped to MAX_COUNT so that arithmetic in kernels cannot overflow."""
    if type(value) is int and 0 <= value <= MAX_COUNT:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise InputError(f"{name} must be a non-negative integer (sys.maxsize for no limit), not {format_value(value)}")
    return min(int(value), MAX_COUNT)


def parse_flag(value: Any, name: str) -> bool:
    """Return a boolean. 0, 1 and numpy's booleans are converted."""
    if not (isinstance(value, (int, np.bool_)) and value in (0, 1)):
        raise InputError(f"{name} must be True or False, not {format_value(value)}")
    return bool(value)


def parse_half_life(value: Any) -> float:
    """Return a positive number of seconds. Infinity means no decay."""
    if type(value) is float and value >= _MIN_HALF_LIFE_SECONDS:
        return value
    seconds = parse_number(value, "half_life", 0, math.inf)
    if seconds == 0:
        raise InputError("half_life must be a positive number of seconds, not 0")
    return max(seconds, _MIN_HALF_LIFE_SECONDS)


def parse_indices(values: Any, name: str) -> Rows:
    """Return rows, groups or positions as a contiguous 1-D int32 array. Their range is not checked."""
    if type(values) is np.ndarray and values.dtype == _INT32 and values.strides == (4,):
        return values
    vector = _parse_vector(values, name)
    if not isinstance(vector, np.ndarray):
        if isinstance(next(iter(vector), None), (bool, np.bool_)):
            raise InputError(f"{name} must contain integers, not booleans")
        try:
            vector = np.asarray(array("d", vector))
        except (TypeError, OverflowError) as error:
            raise InputError(f"{name} must contain 32-bit integers: {error}") from None
    if vector.dtype.kind not in "iuf":
        raise InputError(f"{name} must contain integers, not values of dtype {vector.dtype}")
    with np.errstate(invalid="ignore"):
        indices = vector.astype(np.int32)
    if len(invalid := vector[indices != vector]):
        raise InputError(f"{name} must contain 32-bit integers, not {invalid[0]}")
    return indices


def check_range(indices: Rows, name: str, start: int, stop: int) -> None:
    """Raise InputError unless `start <= index < stop` for every index."""
    values = indices.tolist()  # faster than numpy's reductions for a page of indices
    if values and not (start <= min(values) and max(values) < stop):
        invalid = next(value for value in values if not start <= value < stop)
        raise InputError(f"{name} contains {invalid}, which is outside the range {start} to {stop - 1}")


def parse_scores(values: Any, name: str, expected_length: int) -> Scores:
    """Return a contiguous float64 array of shape (expected_length,)."""
    scores = values
    if not (type(values) is np.ndarray and values.dtype == _FLOAT64 and values.strides == (8,)):
        vector = _parse_vector(values, name)
        try:
            if isinstance(vector, np.ndarray):
                scores = vector.astype(np.float64, casting="same_kind")
            else:
                scores = np.fromiter(vector, np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{name} must contain numbers: {error}") from None
    if len(scores) != expected_length:
        raise InputError(f"{name} has length {len(scores)}, but {expected_length} values are required")
    result: Scores = scores
    return result


def parse_keys(values: Any, name: str) -> Keys:
    """Return 64-bit keys as a 1-D int64 array, which may be strided."""
    if type(values) is np.ndarray and values.dtype == _INT64 and values.ndim == 1 and values.strides[0]:
        return values
    vector = _parse_vector(values, name)
    try:
        if isinstance(vector, np.ndarray):
            return vector.astype(np.int64, casting="safe" if len(vector) else "unsafe")
        return np.asarray(array("q", vector), np.int64)
    except (TypeError, OverflowError) as error:
        raise InputError(f"{name} must contain signed 64-bit integers: {error}") from None


def parse_ids(values: Any, name: str) -> list[str]:
    """Return item, author or tag ids as strings. Integers are converted."""
    return [
        value if type(value) is str else parse_id(value, f"an entry of {name}") for value in _parse_vector(values, name)
    ]


def _parse_vector(values: Any, name: str) -> Collection[Any]:
    """Return `values` as a 1-D array or an in-memory collection, reading at most MAX_LAZY_LENGTH lazy elements."""
    if isinstance(values, _IN_MEMORY_TYPES):
        return values  # type: ignore[return-value]
    if isinstance(values, (str, bytes)) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} must be a list or a 1-D array, not {format_value(values)}")
    if isinstance(values, np.ndarray):
        if values.ndim != 1:
            raise InputError(f"{name} must be a 1-D array, not one of shape {values.shape}")
        if values.dtype.kind == "O":
            values = values.flat
        elif values.strides[0] or len(values) <= MAX_LAZY_LENGTH:
            return np.asarray(values)
    elements = list(islice(values, MAX_LAZY_LENGTH + 1))
    if len(elements) > MAX_LAZY_LENGTH:
        raise InputError(f"{name} yields more than {MAX_LAZY_LENGTH} values")
    return elements
