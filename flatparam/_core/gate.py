"""One call at a time, and what that call asks of ``forward``."""

import threading
from collections.abc import MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .scope import Scope
from .slots import Census


class Request(NamedTuple):
    """What ``call`` has to say. It cannot go in ``forward``'s arguments, which DataParallel cuts up."""

    vector: Tensor | None = None  # None: the model's own weights
    pure: bool = False
    buffers: MutableMapping[str, Tensor] | None = None
    method: str | None = None


class Gate:
    """A FlatModule's transient state. Copies, pickles and replicas each start with a new one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.request: Request | None = None
        # The model's own parameter, while a supplied vector takes its slot for DataParallel to broadcast.
        self.displaced: Tensor | None = None
        # Set in a DataParallel replica: the scope of the thread that made it.
        self.replica_scope: Scope | None = None
        self.census: Census | None = None
        self.checked_against_ddp: tuple[int, ...] = ()

    def locked(self) -> AbstractContextManager[Any]:
        return nullcontext() if is_dynamo_compiling() else self._lock

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, ()
