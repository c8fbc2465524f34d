"""Exact top-k item similarity on sparse binary matrices. It works on arrays, and does no I/O.

`top_k` has the entry points. Importing it loads compiled kernels; importing `types` does not.
"""
