"""Stops glibc from handing every large activation back to the kernel.

Otherwise each layer of a long prompt faults its memory in again, and a whole prompt looks slower
than the same prompt in chunks for a reason that has nothing to do with scheduling.
"""

import ctypes
import platform

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_MIB = 2**20


def keep_freed_memory() -> None:
    """Affects the whole process. Does nothing without glibc."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # The most that glibc accepts.
    mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)
    mallopt(_M_TOP_PAD, 64 * _MIB)  # A thread's arena ignores the threshold and goes by this.
