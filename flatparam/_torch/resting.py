"""What a flattened module holds between calls.

Each parameter stays in its slot, as a view of the vector, so reading it gives the current weights. It is
hidden from ``parameters()``, so optimizers, DDP and ``.to()`` see the vector alone. A gradient that reaches
it has missed the vector, and raises.
"""

import copy
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook


class RestingParameter(nn.Parameter):
    """A parameter whose storage is a stretch of ``vector``."""

    label: str
    vector: Tensor
    start: int
    layer_dtype: torch.dtype

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # As plain views, each would write the whole vector into the pickle.
        return _rebuild, (self.label, self.vector, self.start, self.shape, self.layer_dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RestingParameter":
        vector = copy.deepcopy(self.vector, memo)
        return _rebuild(self.label, vector, self.start, self.shape, self.layer_dtype)

    def requires_grad_(self, mode: bool = True) -> "RestingParameter":
        self.requires_grad = mode
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and not value:
            raise RuntimeError(
                f"{self.label!r} is part of net.flat_param and cannot be frozen on its own. Freeze it "
                "before flatten, or choose what trains with net.split(...)."
            )
        super().__setattr__(name, value)


def rest(parameter: Tensor, name: str, vector: Tensor, start: int, layer_dtype: torch.dtype) -> RestingParameter:
    """Point ``parameter`` into ``vector``; in place where torch allows, so references to it stay current."""
    view = vector.data[start : start + parameter.numel()].view(parameter.shape)
    if torch._has_compatible_shallow_copy_type(parameter, view):
        parameter.data = view
    else:
        parameter = nn.Parameter(view)
    if not isinstance(parameter, RestingParameter):
        parameter.grad = None
        parameter.requires_grad_().register_hook(unserializable_hook(partial(_refuse_gradient, name)))
        parameter.__class__ = RestingParameter
    vars(parameter).update(label=name, vector=vector, start=start, layer_dtype=layer_dtype)
    return cast(RestingParameter, parameter)


def wake(parameter: Tensor, data: Tensor) -> None:
    """Make a resting parameter an ordinary one that holds ``data``."""
    parameter.__class__ = nn.Parameter
    for attribute in RestingParameter.__annotations__:
        delattr(parameter, attribute)
    cast(dict[int, Any], parameter._backward_hooks).clear()
    parameter.data = data


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _rebuild(name: str, vector: Tensor, start: int, shape: torch.Size, dtype: torch.dtype) -> Any:
    return rest(nn.Parameter(vector.data.new_empty(()).expand(shape)), name, vector, start, dtype)


def _refuse_gradient(name: str, grad: Tensor) -> NoReturn:
    raise RuntimeError(
        f"a gradient reached {name!r} outside net.flat_param, where it would be lost. Run the model as "
        "net(...) or fp.call(net, ...), not through net.module or a saved reference to the parameter, and "
        "take a weight for a penalty from net.layout.unpack(net.flat_param). If the model recomputes "
        "activations, it must use torch.utils.checkpoint with use_reentrant=False."
    )
