"""``unroll(carry=...)``: what one batch's loss hands to the next, such as a hidden state or a key-value cache.

The carry is a part of the ``LoopState``, so snapshots and stored runs hold it, and gradients go through it as through
the rule's state. The inner gradient is by the vector alone, and so takes the carry for a constant.
"""

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from .._errors import describe
from .._torch.trees import contiguous_copy, map_tensors, tensors_in
from .._torch.types import PyTree


def check_carry(carry: PyTree, name: str) -> None:
    """Raise if ``carry`` has an object whose contents the loop could neither copy nor differentiate."""
    for leaf in tree_leaves(carry):
        if not (leaf is None or isinstance(leaf, Tensor | int | float | str)):
            raise TypeError(
                f"{name} must hold tensors, numbers, strings or None, in tuples, lists and dicts, got "
                f"{describe(leaf)}. Carry that object's tensors, and build it from them inside loss_fn."
            )


def copy_carry(carry: PyTree) -> PyTree:
    """Return a copy that the loss may change. It is contiguous, or a replay from a file could round differently."""
    return map_tensors(contiguous_copy, carry)


def nodes_of(carry: PyTree) -> set[Node]:
    """Return the nodes at which a walk through one step's graph must stop, or it would cover all earlier steps."""
    return {tensor.grad_fn for tensor in tensors_in(carry) if tensor.grad_fn is not None}
