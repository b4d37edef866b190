"""Which weights have got a gradient. The vector's has zeros for the others, but their own ``grad`` must be None.

Otherwise an optimizer on the layers' parameters would decay a weight that no step uses, and count steps for it.
"""

from collections.abc import Collection, Iterable
from functools import partial
from itertools import compress, repeat
from operator import is_

import torch
from torch import Tensor

from .._torch.autograd import accumulates_into, pass_number
from .._torch.distributed import running_ddp
from .._torch.transforms import under_transform
from .._torch.trees import tensors_in
from .._torch.types import Gradients, PyTree
from .._torch.usage import traced_used_weights, unpacking_node_of


class _CompiledCalls:
    """Has an attribute for each compiled graph that has run since the last step, with the weights that it uses.

    The compiler repeats an assignment to an attribute at each run. A change of a set would make it compile again.
    """


class ReachedWeights:
    """Those of the weights ``names`` that a backward pass has reached through a call, since they were last cleared."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._reached: set[str] = set()
        self._last_pass = -1
        self._compiled = _CompiledCalls()
        # Since the last step: those that no backward pass under DDP has reached, or None if there was no such pass.
        self._missed_under_ddp: set[str] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._reached or any(name in used for used in vars(self._compiled).values())

    def add(self, name: str) -> None:
        self._reached.add(name)

    def discard(self, name: str) -> None:
        self._reached.discard(name)

    def clear(self) -> None:
        self._reached.clear()

    def watch(self, weights: dict[str, Tensor], parameter: Tensor, *, is_replica: bool) -> None:
        """Note which of a call's ``weights`` its backward pass reaches, if that adds to the grad of ``parameter``."""
        node = unpacking_node_of(weights[self._names[0]])
        if node is not None:
            ddp = running_ddp()
            has_ranks = ddp is not None and ddp.process_group.size() > 1
            node.register_prehook(partial(self._note_gradients, parameter, is_replica, has_ranks))

    def _note_gradients(self, parameter: Tensor, is_replica: bool, has_ranks: bool, grads: Gradients) -> None:
        if not accumulates_into(parameter):
            return
        if parameter.grad is None and pass_number() != self._last_pass:  # as after a parent module's zero_grad()
            self._reached.clear()
        self._last_pass = pass_number()
        # DataParallel gives zeros to the unused parameters of a plain model too.
        missed = set() if is_replica else set(compress(self._names, map(is_, grads, repeat(None))))
        self._reached.update([name for name in self._names if name not in missed] if missed else self._names)
        if has_ranks:
            self._missed_under_ddp = missed if self._missed_under_ddp is None else self._missed_under_ddp & missed

    def note_traced_call(self, node_count: int, output: PyTree) -> None:
        """``watch`` for compiled code, which has no hooks. Its forward pass counts until the next optimizer step."""
        if torch.is_grad_enabled() and not under_transform():
            last_nodes = [tensor.view_as(tensor) for tensor in tensors_in(output) if tensor.requires_grad]
            used = traced_used_weights(node_count, len(last_nodes))
            setattr(self._compiled, str(used), tuple([self._names[position] for position in used]))

    def missed_under_ddp(self) -> Collection[str]:
        return self._missed_under_ddp or ()

    def after_step(self, stepped: Collection[str]) -> None:
        """Forget the forward passes before this step of the weights ``stepped``."""
        graphs = vars(self._compiled)
        for key, used in graphs.items():
            graphs[key] = tuple(name for name in used if name not in stepped)
        if stepped:
            self._missed_under_ddp = None
