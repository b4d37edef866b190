"""Tensors in nested containers, which torch calls pytrees."""

import copy
from collections.abc import Callable, MutableMapping

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .types import PyTree

# The next two functions have shortcuts for the usual containers, with which a small model's step is a tenth faster.
_LEAF_TYPES = (type(None), bool, int, float, str, torch.Size)  # torch 2.11 cannot compile a look at that one's module


def tensors_in(tree: PyTree) -> list[Tensor]:
    """Return the tensors in nested tuples, lists, dicts and registered containers."""
    if isinstance(tree, Tensor):
        return [tree]
    kind = type(tree)
    if kind in _LEAF_TYPES:
        return []
    if kind is tuple or kind is list or kind is dict or _is_own_named_tuple(kind):
        return [tensor for item in (tree.values() if kind is dict else tree) for tensor in tensors_in(item)]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_inexact(tensor: Tensor) -> bool:
    """Whether ``tensor`` is of a dtype that can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout == torch.strided else tensor.clone()


def map_tensors(function: Callable[[Tensor], object], tree: PyTree) -> PyTree:
    """Return ``tree`` in new containers, with ``function`` applied to each tensor, in the order of ``tensors_in``."""
    if isinstance(tree, Tensor):
        return function(tree)
    kind = type(tree)
    if kind in _LEAF_TYPES:
        return tree
    if kind is dict:
        return {key: map_tensors(function, item) for key, item in tree.items()}
    if kind is tuple or kind is list:
        return kind([map_tensors(function, item) for item in tree])
    if _is_own_named_tuple(kind):
        return kind(*[map_tensors(function, item) for item in tree])
    return tree_map_only(Tensor, function, tree)


def _is_own_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and kind.__module__.startswith("flatparam.")


def is_sequence(value: object) -> bool:
    """Whether ``value`` is a plain tuple or list, or a named tuple, which ``sequence_like`` can make again."""
    kind = type(value)
    return kind is tuple or kind is list or (isinstance(value, tuple) and "_fields" in vars(kind))


def sequence_like(sequence: PyTree, items: list[PyTree]) -> PyTree:
    kind = type(sequence)
    return kind(items) if kind is tuple or kind is list else kind(*items)


def copy_batch(batch: PyTree, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> PyTree:
    """Return ``batch`` in new containers, with ``convert`` applied to each tensor."""

    def copy_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if isinstance(leaf, MutableMapping):  # one that torch does not know, such as a BatchEncoding
            copied = copy.copy(leaf)
            for key, value in list(leaf.items()):
                copied[key] = copy_batch(value, convert)
            return copied
        return leaf

    return tree_map(copy_leaf, batch)
