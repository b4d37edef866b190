"""Refuse a penalty that counts a slice twice.

``parameters()`` lists a sliced weight and then its leaves, and the weight's gradient goes to those leaves too. So
``sum(p.square().sum() for p in model.parameters())`` would give them twice their gradient. Either term alone is right,
and so are two different terms. What marks the mistake is that one operation, at one place in the user's code, takes the
weight and then a leaf. torch reports no use of a plain Parameter. So after such a use of the weight, its leaves have
another class until their next use, or until that use's graph is dropped.
"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.compiler import is_dynamo_compiling

from .._ops.handlers import is_metadata_access
from .._torch.autograd import is_wanted
from .._torch.modes import no_subclasses
from .._torch.trees import tensors_in
from .._torch.types import Args, Kwargs, TorchFunction

_ATTRIBUTE = "_flatparam_use_of_weight"


class _UseOfWeight(NamedTuple):
    name: str
    site: tuple[object, ...]  # the operation, and the user's instruction that called it
    node: weakref.ref[Node]  # through which the weight gets the gradient of that use

    def check_not_both(self, *_: object) -> None:
        if (node := self.node()) is not None and is_wanted(node):
            self.refuse()

    def refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            f"a term of the loss has both {self.name!r} and its leaf, as a penalty over parameters() does, so it "
            "would count the selected entries twice. Take only the parameters that require grad."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()  # a weak reference cannot be pickled


class _WatchedLeaf(nn.Parameter):
    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]  # a copy is not watched

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if is_dynamo_compiling() or is_metadata_access(func):
            with no_subclasses():
                return func(*args, **(kwargs or {}))
        leaves = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is cls]
        uses = [vars(leaf)[_ATTRIBUTE] for leaf in leaves]
        stop_watching(leaves)
        result = func(*args, **(kwargs or {}))
        for use in uses:
            if use.site == _site(func, None):
                for tensor in tensors_in(result):
                    if tensor.grad_fn is not None:
                        tensor.grad_fn.register_prehook(use.check_not_both)
        return result


def watch_leaves(
    name: str, layer: nn.Module, leaves: Sequence[Tensor], func: TorchFunction, arguments: object, plain: Tensor
) -> None:
    """Note that ``func`` has taken ``plain`` in the place of the weight ``name``, which was among its ``arguments``."""
    site = _site(func, layer)
    if site is None or plain.grad_fn is None:
        return
    use = _UseOfWeight(name, site, weakref.ref(plain.grad_fn))
    if any(tensor is leaf for tensor in tensors_in(arguments) for leaf in leaves):  # as in torch.cat(parameters)
        plain.grad_fn.register_prehook(use.refuse)
        return
    for leaf in leaves:
        if type(leaf) in (nn.Parameter, _WatchedLeaf):
            vars(leaf)[_ATTRIBUTE] = use
            leaf.__class__ = _WatchedLeaf
    weakref.finalize(plain.grad_fn, _end_of_use, use, list(leaves))


def _end_of_use(use: _UseOfWeight, leaves: Sequence[Tensor]) -> None:
    stop_watching([leaf for leaf in leaves if vars(leaf).get(_ATTRIBUTE) is use])


def stop_watching(leaves: Iterable[Tensor]) -> None:
    for leaf in leaves:
        if type(leaf) is _WatchedLeaf:
            leaf.__class__ = nn.Parameter  # type: ignore[assignment]
            del vars(leaf)[_ATTRIBUTE]


def _site(func: TorchFunction, layer: nn.Module | None) -> tuple[object, ...] | None:
    """Return where the user's code has called ``func``, or None if a layer's own ``forward`` has."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("flatparam", "torch"):
        if frame.f_code.co_name == "forward":  # of one of torch's layers
            return None
        frame = frame.f_back
    is_layers_own = layer is not None and frame.f_code is getattr(type(layer).forward, "__code__", None)
    return None if is_layers_own else (func, frame.f_code, frame.f_lasti)
