"""Timing helpers shared by the benchmarks."""

import time


def measure_seconds(function, *args, **kwargs):
    """Call `function(*args, **kwargs)` and return its wall-clock duration in seconds."""
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start
