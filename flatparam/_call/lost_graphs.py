"""Find the gradients of a custom Function that lack a part of their graph, so that a second derivative would be wrong.

``forward`` records no graph. So a tensor that it computes from its inputs, and keeps for ``backward``, looks like a
constant, though it is none. A fused loss keeps its whole gradient in that way. Saved noise, a mask and a feedback
matrix look just the same, and are true constants.

To tell them apart, the operations are followed. ``ForwardTracker`` marks the memory that gets values from a
differentiable tensor. ``BackwardTracker`` then calls a tensor *detached* if it has such values and no graph, or was
computed from one that has. It also sees ``backward`` drop a graph itself, by ``detach``, ``no_grad`` or NumPy.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._ops.handlers import operation_name, reads_values
from .._torch.autograd import base_of, has_graph, next_node_number, node_number
from .._torch.modes import FunctionMode, in_function_with_or_without_grad
from .._torch.transforms import storage_of
from .._torch.trees import is_inexact, tensors_in
from .._torch.types import Args, Context, Kwargs, TorchFunction

# Each of these has an in-place form too, with an underscore.
_ZERO_DERIVATIVE = {"sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside", "bernoulli"}
_ZERO_DERIVATIVE |= {"eq", "ne", "lt", "le", "gt", "ge"}
# These write to their first argument, and do not read it.
_FILLS = {"zero_", "fill_", "uniform_", "normal_", "random_", "copy_"}
# These hand a tensor's values to code that no function mode sees, such as NumPy or a Triton kernel.
_EXPORTS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__"}

# For each marked storage: autograd's sequence number when it was written. A Function's node is made just before its
# ``forward`` runs, so that forward's marks are above the node's number, and those of earlier ones are not.
_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def _mark_of(tensor: Tensor) -> int:
    storage = storage_of(tensor)
    return -1 if storage is None else _marks.get(storage, -1)


class _Operation:
    """One torch call, as a flow of values from its ``sources`` to its floating-point ``results``."""

    def __init__(self, func: TorchFunction, args: Args, kwargs: Kwargs, result: object) -> None:
        self.name = operation_name(func)
        written = tensors_in(args[0] if self.name == "__setitem__" else result)
        self.results = [tensor for tensor in written if is_inexact(tensor)]
        self.operands = [tensor for tensor in tensors_in((args, kwargs)) if is_inexact(tensor)]
        if self.name.removesuffix("_") in _ZERO_DERIVATIVE:
            self.sources = []
        elif self.name in _FILLS or self.name.startswith("new") or self.name.endswith("_like"):
            self.sources = [tensor for tensor in tensors_in((args[1:], kwargs)) if is_inexact(tensor)]
        else:
            self.sources = [tensor for tensor in self.operands if reads_values(tensor, self.name, args)]
        self.overwrites = self.name in _FILLS or (self.name.endswith("_") and self.name[:-1] in _ZERO_DERIVATIVE)


class ForwardTracker:
    """Is shown the operations inside each custom Function's ``forward``."""

    def __init__(self) -> None:
        self.first_number: int | None = None  # the lowest mark of the running ``forward``; None between Functions
        self._exports: set[int] = set()  # the marks at which a ``forward`` has handed dependent values out

    def note(self, func: TorchFunction, args: Args, kwargs: Kwargs, result: object) -> None:
        number = next_node_number()
        first_number = self.first_number = self.first_number or number
        operation = _Operation(func, args, kwargs, result)

        def is_dependent(tensor: Tensor) -> bool:
            return tensor.requires_grad or _mark_of(tensor) >= first_number

        if operation.name in _EXPORTS and any(map(is_dependent, operation.operands)):
            self._exports |= {first_number, number}
        depends = any(map(is_dependent, operation.sources))
        for tensor in operation.results:
            if (storage := storage_of(tensor)) is None:
                continue
            if depends:
                _marks[storage] = number
            elif operation.overwrites and tensor.nbytes == storage.nbytes():  # all the earlier values are gone
                _marks.pop(storage, None)

    def has_exported(self, node: Context) -> bool:
        return node_number(node) + 1 in self._exports  # type: ignore[arg-type]


class BackwardTracker(FunctionMode):
    """Follows one run of the ``backward`` of ``node``.

    Args:
        has_exported: Whether ``forward`` has handed dependent values out. Any tensor that ``backward`` has not computed
            itself may then hold some.
    """

    def __init__(self, node: Context, grad_outputs: Sequence[Tensor | None], has_exported: bool) -> None:
        super().__init__()
        self._number = node_number(node)  # type: ignore[arg-type]
        self._grad_outputs = grad_outputs
        self._has_exported = has_exported
        # These hold their tensors by id, so that no id is used again.
        self._detached: dict[int, Tensor] = {}
        self._constants = {id(grad): grad for grad in tensors_in(grad_outputs)}  # they rightly have no graph
        self._unread = dict(self._constants)  # the incoming gradients that no operation has used
        self._used_outputs: set[int] = set()  # the positions of the Function's own outputs that an operation has used

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        operation = _Operation(func, args, kwargs, result)
        for tensor in operation.operands:
            self._unread.pop(id(tensor), None)
        if not in_function_with_or_without_grad():  # a Function that ``backward`` applies has a derivative of its own
            self._note(operation, takes_array=any(type(each).__name__ == "ndarray" for each in args))
        return result

    def _note(self, operation: _Operation, takes_array: bool) -> None:
        if operation.name in _EXPORTS:
            self._has_exported |= any(has_graph(tensor) or self._is_detached(tensor) for tensor in operation.operands)
        for tensor in operation.sources if operation.results else ():
            if tensor.grad_fn is not None and node_number(tensor.grad_fn) == self._number:
                self._used_outputs.add(tensor.output_nr)
        from_detached = any(map(self._is_detached, operation.sources)) or (takes_array and self._has_exported)
        from_graph = any(map(has_graph, operation.sources))
        for tensor in operation.results:
            if from_detached or (from_graph and not has_graph(tensor)):
                self._detached[id(tensor)] = tensor
                if operation.name.endswith("_") and (base := base_of(tensor)) is not None:  # a write through a view
                    self._detached[id(base)] = base
            elif not tensor.requires_grad:
                self._constants[id(tensor)] = tensor

    def _is_detached(self, tensor: Tensor) -> bool:
        if id(tensor) in self._detached or id(base_of(tensor)) in self._detached:
            return True
        if has_graph(tensor) or id(tensor) in self._constants:
            return False
        return self._has_exported or _mark_of(tensor) > self._number

    def lacks_terms(self, gradient: Tensor) -> bool:
        """Whether the graph of ``gradient``, which ``backward`` has returned, misses a tensor that it depends on."""
        # An intermediate that is returned as an extra output has a graph. But that leads back to this ``backward``,
        # which then ignores the gradient for it.
        ignores_output = any(id(self._grad_outputs[i]) in self._unread for i in self._used_outputs)
        return (ignores_output and id(gradient) not in self._unread) or self._is_detached(gradient)
