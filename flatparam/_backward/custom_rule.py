"""Run the user's rule of ``custom_backward`` for one layer call."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._layers.operations import LayerGradients, Needs
from .._layers.parsers import LayerCall
from .._messages import describe
from .._torch.lazy_tensor import LazyTensor
from .._torch.transforms import backward_is_transformed, version

# native(grad_output, input, weight) and rule(native, grad_output, input, weight), as in ``custom_backward``.
NativeBackward = Callable[[Tensor, Tensor, Tensor], LayerGradients]
CustomBackwardFunction = Callable[[NativeBackward, Tensor, Tensor, Tensor], LayerGradients]


def run_rule(
    rule: CustomBackwardFunction, name: str, layer_call: LayerCall, grad: Tensor, needs: Needs
) -> LayerGradients:
    """Return the gradients that ``rule`` gives the layer of the weight ``name``, or None for those not needed."""
    native = _Native(layer_call, needs)
    gradients = _checked(rule(native, grad, layer_call.input, layer_call.weight), name, layer_call, needs)
    native.compute_kept()
    return gradients


class _Native:
    """torch's own backward pass of a layer call.

    A rule may read any of its three results. But autograd needs no gradient for a first layer's input or for a frozen
    weight, and most rules return those unread. So each of them is computed only if read.
    """

    def __init__(self, layer_call: LayerCall, needs: Needs) -> None:
        self._operation = layer_call.operation
        self._has_bias = layer_call.bias is not None
        self._needs_input, self._needs_weight, _ = needs
        self._lazy: list[weakref.ref[LazyTensor]] = []

    def __call__(self, grad_output: Tensor, input: Tensor, weight: Tensor) -> LayerGradients:
        backward = partial(self._operation.backward, grad_output, input, weight)
        if torch.is_grad_enabled() or backward_is_transformed(grad_output):  # a LazyTensor cannot follow those
            return backward((True, True, self._has_bias))
        grad_input, grad_weight, grad_bias = backward((self._needs_input, self._needs_weight, self._has_bias))
        arguments = grad_output, input, weight
        if grad_input is None:
            grad_input = self._make_lazy(input, arguments, lambda: backward((True, False, False))[0])
        if grad_weight is None:
            grad_weight = self._make_lazy(weight, arguments, lambda: backward((False, True, False))[1])
        return grad_input, grad_weight, grad_bias

    def _make_lazy(self, like: Tensor, arguments: Sequence[Tensor], compute: Callable[[], Tensor | None]) -> Tensor:
        versions = list(map(version, arguments))

        def compute_checked() -> Tensor:
            if list(map(version, arguments)) != versions:
                raise RuntimeError(
                    "the rule has changed an argument of native in place, and only then read a result that native had "
                    "put off computing. Make that change out of place."
                )
            result = compute()
            assert result is not None
            return result

        tensor = LazyTensor(like, compute_checked)
        self._lazy.append(weakref.ref(tensor))
        return tensor

    def compute_kept(self) -> None:
        """Compute the lazy results that the rule has kept, say to log them, before a step changes the weight."""
        for reference in self._lazy:
            if (tensor := reference()) is not None:
                tensor.materialize()


def _checked(gradients: object, name: str, layer_call: LayerCall, needs: Needs) -> LayerGradients:
    """Return those of a rule's ``gradients`` that are needed, after checking their number and shapes."""
    if not isinstance(gradients, tuple | list) or len(gradients) != 3:
        found = f"{len(gradients)} values" if isinstance(gradients, tuple | list) else describe(gradients)
        raise TypeError(f"rule must return (grad_input, grad_weight, grad_bias) for {name!r}, got {found}.")
    tensors = {"input": layer_call.input, "weight": layer_call.weight, "bias": layer_call.bias}
    results = []
    for (label, tensor), gradient, is_needed in zip(tensors.items(), gradients, needs, strict=True):
        if isinstance(gradient, LazyTensor):
            gradient = gradient.materialize() if is_needed else None
        if gradient is not None and tensor is not None and getattr(gradient, "shape", None) != tensor.shape:
            raise ValueError(
                f"rule must give {name!r} a grad_{label} of shape {tuple(tensor.shape)}, got {describe(gradient)}."
            )
        results.append(gradient if is_needed else None)
    grad_input, grad_weight, grad_bias = results
    return grad_input, grad_weight, grad_bias
