"""Returns freed memory to the operating system."""

import ctypes
import sys


def release_free_memory() -> None:
    """Release the free pages inside glibc's heap, which it would keep for good after a large load."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))
