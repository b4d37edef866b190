"""Hand freed CPU memory back to the system.

torch asks glibc for aligned blocks, and a freed one is slightly too small for the next request of the same size
unless its neighbours are free too. Small objects that live on, such as graph nodes, end up as those neighbours.
A loop that keeps its graph then grows in resident memory as if it had freed nothing.

Upstream: pytorch/pytorch#41486.
"""

import ctypes
import platform


class Trimmer:
    """Trims once per ``interval`` bytes freed. Trimmed pages must be faulted in again, which costs time."""

    def __init__(self, interval: int = 288 * 2**20) -> None:
        self._interval = interval
        self._freed = 0

    def freed(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed >= self._interval and platform.libc_ver()[0] == "glibc":
            self._freed = 0
            ctypes.CDLL(None).malloc_trim(0)
