"""JIT compilation, array types, hash tables and top-k selection, which all numba kernels share."""
