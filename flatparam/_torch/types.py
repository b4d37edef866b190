"""Types for things that torch leaves untyped."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.autograd.graph import Node

# What a ``backward`` gets and gives: a gradient, or None, for each output or input.
Gradients = tuple[Tensor | None, ...]
# Tensors and other values in nested tuples, lists and dicts: a user's batch, a rule's state, a model's output.
PyTree = Any
# A function that ``__torch_function__`` is asked about, and the arguments of any call that is only passed on.
TorchFunction = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Context(Protocol):
    """The ``ctx`` of a ``torch.autograd.Function``. It is also the Function's node, and takes any attribute."""

    needs_input_grad: tuple[bool, ...]
    next_functions: tuple[tuple[Node | None, int], ...]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """Each is a tensor, or None where None was saved."""

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


class VmapInfo(Protocol):
    """The first argument of a Function's ``vmap`` rule."""

    batch_size: int
