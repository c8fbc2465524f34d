"""Type aliases that say what an array means, and the numba types of kernel arguments."""

from typing import Any

import numpy as np
from numba import typeof, types
from numpy.typing import NDArray

from feedloom.kernels.jit import make_array_type

Keys = NDArray[np.int64]  # 64-bit hashes of item ids, user ids or labels
Rows = NDArray[np.int32]  # item indices in this process's catalogue
Groups = NDArray[np.int32]  # author, tag, attribute value or geohash cell indices in this process's catalogue
Indices = NDArray[np.int32]  # indices into another array
Offsets = NDArray[np.int64]  # start of each list in a concatenation of lists
Counts = NDArray[np.integer[Any]]
Stamps = NDArray[np.int64]  # packed event time, type code and flags
Words = NDArray[np.int64]  # a stored binary value, viewed as 64-bit words
HashTable = NDArray[np.int64]  # open addressing; one row for each slot
Scores = NDArray[np.float64]  # higher is better
Floats = NDArray[np.float64]  # weights, seconds, kilometres and other measurements
Mask = NDArray[np.bool_]
Records = NDArray[Any]  # a structured dtype

INT = types.int64
FLOAT = types.float64
BOOL = types.boolean
BYTES = typeof(b"")

INT64_ARRAY = make_array_type(types.int64)
INT32_ARRAY = make_array_type(types.int32)
FLOAT64_ARRAY = make_array_type(types.float64)
# Also accepts a slice with a step, or one field of a structured array.
STRIDED_INT64_ARRAY = types.Array(types.int64, 1, "A", readonly=True, aligned=False)
WRITABLE_INT32_ARRAY = types.int32[::1]
HASH_TABLE = types.int64[:, ::1]  # writable

NO_KEYS = np.frombuffer(b"", np.int64)  # read-only, like every array over `bytes`
NO_ROWS = np.empty(0, np.int32)
NO_SCORES = np.empty(0)
