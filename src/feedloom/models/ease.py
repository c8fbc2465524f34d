"""Trains EASE, a linear autoencoder: the ridge regression of each item's users on those of all other items.

With the Gram matrix G of the binary user-item matrix and P = inverse(G + regularisation * I), the weight of item i in
the prediction of item j is `-P[i, j] / P[j, j]`.
"""

import threading
from collections.abc import Iterable

import numpy as np
from numba import types
from numpy.typing import NDArray
from scipy.linalg.lapack import spotrf, spotri
from threadpoolctl import ThreadpoolController

from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.top_k import select_top_floats
from feedloom.kernels.types import INT, INT32_ARRAY, Indices, Offsets

SymmetricMatrix = NDArray[np.float32]  # square; only the upper triangle is valid
Weights = NDArray[np.float32]

_MIN_RELATIVE_REGULARISATION = 1e-6  # of the trace; keeps the matrix positive definite in float32
_thread_pools = ThreadpoolController()
_thread_limit_lock = threading.Lock()  # the limit is process-wide, so overlapping calls would restore the wrong value


def train_ease(
    batches: Iterable[tuple[Indices, Indices]], item_count: int, regularisation: float, max_length: int
) -> tuple[Offsets, Indices, Weights]:
    """Return each item's `max_length` largest positive weights as CSR arrays: offsets, predicted items and weights.

    A batch holds all the distinct (user, item) pairs of its users, sorted by user and then by item. Memory is
    4 * item_count ** 2 bytes.
    """
    matrix = np.zeros((item_count, item_count), np.float32)
    pair_count = 0
    for users, items in batches:
        _add_to_gram_matrix(matrix, users, items)
        pair_count += len(items)
    if item_count:
        matrix[np.diag_indices(item_count)] += max(regularisation, _MIN_RELATIVE_REGULARISATION * pair_count)
        matrix = _invert_matrix(matrix)
    return _select_top_weights(matrix, max_length)


def _invert_matrix(matrix: SymmetricMatrix) -> SymmetricMatrix:
    """Invert the positive definite `matrix` in place, by Cholesky factorisation.

    It uses one thread, because on a busy machine BLAS threads spin for several times as long as they work.
    """
    with _thread_limit_lock, _thread_pools.limit(limits=1, user_api="blas"):
        factor, status = spotrf(matrix.T, lower=True, clean=False, overwrite_a=True)  # .T is in Fortran order
        if status:
            raise ArithmeticError(f"the Cholesky factorisation for EASE failed, with LAPACK status {status}")
        inverse: SymmetricMatrix = spotri(factor, lower=True, overwrite_c=True)[0].T
    return inverse


@compile_kernel(types.float32[:, ::1], INT32_ARRAY, INT32_ARRAY, nogil=True)
def _add_to_gram_matrix(matrix: SymmetricMatrix, users: Indices, items: Indices) -> None:
    stop = 0  # of the current user's pairs
    for i, item in enumerate(items):
        while stop < len(users) and users[stop] == users[i]:
            stop += 1
        for other in items[i:stop]:
            matrix[item, other] += 1


@compile_kernel(types.float32[:, ::1], INT, nogil=True)
def _select_top_weights(inverse: SymmetricMatrix, max_length: int) -> tuple[Offsets, Indices, Weights]:
    item_count = len(inverse)
    offsets = np.zeros(item_count + 1, np.int64)
    neighbours = np.empty(item_count * min(max_length, item_count), np.int32)
    weights = np.empty(len(neighbours), np.float32)
    scales = np.empty(item_count)
    for item in range(item_count):
        scales[item] = -1 / inverse[item, item]
    row_weights = np.empty(item_count)
    row_items = np.empty(item_count, np.int64)
    size = 0
    for item in range(item_count):
        positive_count = 0
        for other in range(item_count):
            weight = np.float32(inverse[min(item, other), max(item, other)] * scales[other])
            row_weights[positive_count] = weight
            row_items[positive_count] = other
            positive_count += 1 if weight > 0 else 0
        for index in select_top_floats(row_weights[:positive_count], row_items[:positive_count], max_length):
            neighbours[size] = row_items[index]
            weights[size] = row_weights[index]
            size += 1
        offsets[item + 1] = size
    return offsets, neighbours[:size], weights[:size]
