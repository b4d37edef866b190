"""Hand freed CPU memory back to the system.

torch asks glibc for aligned blocks, and a freed one is slightly too small for the next request of the same size
unless its neighbours are free too. Small objects that live on, such as graph nodes, end up as those neighbours.
A loop that keeps its graph then grows in resident memory as if it had freed nothing.

Upstream: pytorch/pytorch#41486.
"""

import ctypes
import platform


def trim_heap() -> None:
    """Trimmed pages must be faulted in again when they are next used, which costs time."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Trimmer:
    """Trims once per ``interval`` bytes freed."""

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._freed = 0

    def freed(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed >= self._interval:
            self._freed = 0
            trim_heap()
