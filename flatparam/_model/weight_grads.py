"""Read and write one weight's ``grad``, which is really part of the vector's gradient or a leaf's gradient."""

import torch
from torch import Tensor

from .._slices.pieces import Piece
from .._torch.memory import has_views
from .split import VectorSplit


def read_vector_grad(vector: Tensor, piece: Piece) -> Tensor | None:
    """Return a view of ``piece`` of the vector's gradient, or None if the vector has none."""
    return None if vector.grad is None else piece.read(vector.grad)


def write_vector_grad(vector: Tensor, piece: Piece, gradient: Tensor | None) -> None:
    """Copy ``gradient`` into ``piece`` of the vector's gradient. None zeroes that piece."""
    if vector.grad is None:
        if gradient is None:
            return
        vector.grad = torch.zeros_like(vector)
    elif gradient is not None and gradient.is_set_to(piece.read(vector.grad)):  # as after weight.grad -= x
        return
    elif vector.grad.requires_grad or has_views(vector.grad):
        vector.grad = vector.grad.clone()  # assigning to grad must not change a gradient that the user has kept
    if gradient is None:
        piece.read(vector.grad).zero_()
    else:
        piece.read(vector.grad).copy_(gradient)


def read_leaf_grad(split: VectorSplit, name: str) -> Tensor | None:
    """Return the gradient of the leaf that is the whole weight ``name``. Raise if only parts of it have gradients."""
    keys = split.keys.get(name, [])
    if keys and split.is_whole(name):
        return split.parameters[keys[0]].grad
    if any(split.parameters[key].grad is not None for key in keys):
        raise _no_grad_error(name)
    return None


def write_leaf_grad(split: VectorSplit, name: str, gradient: Tensor | None) -> None:
    """Set the gradient of the leaf that is the whole weight ``name``. Raise if that needs a leaf and there is none."""
    keys = split.keys.get(name, [])
    if keys and split.is_whole(name):
        split.parameters[keys[0]].grad = gradient
    elif gradient is not None or any(split.parameters[key].grad is not None for key in keys):
        raise _no_grad_error(name)


def _no_grad_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} has no grad of its own, because the model is split and its leaves get the gradients. Give "
        "net.parameters() to the optimizer, to zero_grad and to clipping."
    )
