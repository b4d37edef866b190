"""``torch.autograd.grad`` in a compiled loss, as for a gradient penalty.

The compiler takes the inner gradient with ``torch.func.grad``, which has a graph of its own. In that graph only the
vector requires grad, and torch forbids making any other tensor do so. But the graph is an ordinary one, so without that
ban, ``autograd.grad`` works on it, and all that it computes is also recorded for the meta-gradient.
"""

import torch
from torch import Tensor
from torch.fx import map_arg

from .._torch.compiler import example_of, one_node, run_while_compiling, traced_nodes
from .._torch.modes import FunctionMode
from .._torch.transforms import is_in_innermost_grad, requiring_grad_allowed
from .._torch.trees import is_inexact, map_tensors, tensors_in
from .._torch.types import Args, Kwargs, PyTree, TorchFunction

_CAPTURED = "the loss takes a gradient by a tensor that it captures. Pass that tensor in batches"


def in_inner_graph(tree: PyTree) -> PyTree:
    """Return ``tree`` with tensors that the loss can differentiate by. Each requires grad if it does outside."""
    return map_tensors(
        lambda tensor: _alias(tensor) if is_inexact(tensor) and tensor.layout == torch.strided else tensor, tree
    )


@one_node
def _alias(tensor: Tensor) -> Tensor:
    alias = tensor.view_as(tensor)
    return _requires_grad(alias).view_as(alias) if tensor.requires_grad else alias


class TracedGradientsMode(FunctionMode):
    """Is on while the compiler traces a loss."""

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if getattr(func, "__name__", None) == "requires_grad_":
            return _requires_grad(*args, **kwargs)
        return func(*args, **kwargs)


@one_node
def _requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    if not is_in_innermost_grad(tensor):
        raise RuntimeError(_CAPTURED)
    with requiring_grad_allowed():
        return tensor.requires_grad_(requires_grad)


@run_while_compiling
def refuse_gradients_by_captured(node_count: int) -> None:
    """Raise if a later node takes a gradient by a tensor outside that graph. With ``allow_unused`` it would be None."""
    for node in traced_nodes()[node_count:]:
        if node.target is torch.autograd.grad:
            inputs = map_arg(node.kwargs["inputs"] if "inputs" in node.kwargs else node.args[1], example_of)
            if not all(map(is_in_innermost_grad, tensors_in(inputs))):
                raise RuntimeError(_CAPTURED)
