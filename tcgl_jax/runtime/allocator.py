"""Tuning for glibc's memory allocator. With any other C library, these functions do nothing."""

import ctypes
import os
import platform
import sys


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def release_freed_memory() -> None:
    """Returns the heap's free pages to the operating system."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def restart_with_huge_pages() -> None:
    """Re-executes Python so that glibc backs large allocations with 2 MB pages, unless `GLIBC_TUNABLES` is set.

    On a CPU, XLA allocates a new temporary buffer for every step. With 4 kB pages, the resulting page faults take from
    a tenth to a third of a train step, depending on the processor. glibc reads this tunable only at process start, so
    call this function only from an entry point.

    No library call is equivalent. `mallopt` can keep freed blocks for reuse, which is as fast but multiplies peak
    memory by 1.3 to 2.3. `madvise` needs the addresses of XLA's buffers, and `prctl` can only disable huge pages.
    """
    if _has_glibc() and "GLIBC_TUNABLES" not in os.environ:
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
