"""Hand freed CPU memory back to the system.

torch asks glibc for aligned blocks, and a freed one is slightly too small for the next request of the same size
unless its neighbours are free too. Small objects that live on, such as graph nodes, end up as those neighbours.
A loop that keeps its graph then grows in resident memory as if it had freed nothing.
"""

import ctypes
import platform

# Trimmed pages must be faulted in again, so trimming more often costs time for little memory.
_INTERVAL = 288 * 2**20


class Trimmer:
    """Trims once per so many bytes freed, so that small models never pay for it."""

    def __init__(self) -> None:
        self._freed = 0

    def freed(self, nbytes: int) -> None:
        self._freed += nbytes
        if self._freed >= _INTERVAL and platform.libc_ver()[0] == "glibc":
            self._freed = 0
            ctypes.CDLL(None).malloc_trim(0)
