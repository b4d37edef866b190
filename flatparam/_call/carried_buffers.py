"""``call(buffers=...)`` in a loop that has a carry, or in a ``StoredRun``.

Elsewhere a call overwrites the caller's buffers, and a step that runs again leaves them alone. Here they are a value
like any other: each run of a step puts new tensors into the dict, and those have a gradient.
"""

import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from .._changes import Attributes, temporarily
from .._torch.transforms import under_transform
from .._torch.trees import map_tensors, tensors_in
from .._torch.types import PyTree

# For each buffer from before or after an update: a weak reference to the ``CarriedBuffers`` that made the update.
_updated_by = WeakTensorKeyDictionary()


class CarriedBuffers:
    """The updates that the calls make in one run of a loss, which has got this ``carry``."""

    def __init__(self, carry: PyTree) -> None:
        self._carry = carry
        # By id: each buffer that an update has replaced, and its successor. The loss may have given the call a copy of
        # its dict, and so still hold the old tensor.
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}

    def takes(self, buffers: Mapping[str, Tensor]) -> bool:
        """The compiler cannot follow a tensor by its id, so there ``buffers`` must be one of the carry's own dicts."""
        if not is_dynamo_compiling():
            return True
        return any(leaf is buffers for leaf in tree_leaves(self._carry, is_leaf=lambda node: node is buffers))

    def up_to_date(self, tree: PyTree) -> PyTree:
        """Return ``tree`` with the latest value of each buffer in it, as if the updates had been made in place."""

        def latest(tensor: Tensor) -> Tensor:
            while id(tensor) in self._replaced:
                tensor = self._replaced[id(tensor)][1]
            return tensor

        return map_tensors(latest, tree) if self._replaced else tree

    def update(
        self, buffers: MutableMapping[str, Tensor], results: Mapping[str, Tensor], written: Collection[str]
    ) -> None:
        """Put a call's ``results`` into ``buffers``. The call is known to have ``written`` to some of them."""
        # A checkpoint's recomputation may go on to update the call's own tensors, so the dict gets clones.
        if is_dynamo_compiling():
            buffers.update({name: results[name].clone() for name in buffers})
            return
        latest = self.up_to_date(dict(buffers))
        own = set(map(id, tensors_in(self.up_to_date(self._carry))))

        def may_differ(name: str) -> bool:
            """A write through ``.data`` shows only in the values, whose comparison makes the host wait for a GPU."""
            if name in written or id(latest[name]) in own:
                return results[name] is not latest[name]
            return not under_transform() and not torch.equal(latest[name], results[name])

        changed = list(filter(may_differ, buffers))  # constants may stay outside the carry
        for name in changed:
            if buffers[name] in _updated_by and _updated_by[buffers[name]]() is not self:
                raise RuntimeError(
                    f"buffers[{name!r}] goes from step to step outside the loop's carry, so a step that runs again "
                    "would update it twice. Pass that dict as carry=, and return it from loss_fn beside the loss."
                )
        for name in changed:
            old, new = latest[name], results[name].clone()
            self._replaced[id(old)] = old, new
            _updated_by[old] = _updated_by[new] = weakref.ref(self)
            buffers[name] = new


class _ThisThread(threading.local):
    def __init__(self) -> None:  # with a default in the class, the compiler's guard fails once the thread has set it
        self.carried: CarriedBuffers | None = None  # the scope cannot hold it, because the compiler sees no scope


_thread = _ThisThread()


@contextmanager
def carrying(carried: CarriedBuffers | None) -> Iterator[CarriedBuffers | None]:
    """A context for one run of a loss."""
    with temporarily([(Attributes(_thread), "carried", carried)]):
        yield carried


def carried_buffers() -> CarriedBuffers | None:
    return _thread.carried
