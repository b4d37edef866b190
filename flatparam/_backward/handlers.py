"""The handlers of weights that have a backward rule: they run layer calls with another backward pass."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._call.step_context import StepContext
from .._errors import describe
from .._ops.handlers import is_metadata_access, like_input, operation_name, reads_values, uses_values
from .._ops.layer_calls import PARSERS, Embedding, LayerCall, LayerGradients, Needs, Operation
from .._ops.ruled import PRODUCTS, RuledWeight, WeightHandler
from .._torch.autograd import without_overrides
from .._torch.compiler import name_last_function
from .._torch.modes import LazyTensor, in_autograd_function
from .._torch.transforms import (
    backward_is_transformed,
    version,
    with_cached_signature,
)
from .._torch.trees import tensors_in
from .._torch.types import Args, Context, Kwargs, PyTree, TorchFunction
from .attachments import backward_rule_applies, refuse_second_derivative

# native(grad_output, input, weight) and rule(native, grad_output, input, weight), as in ``custom_backward``.
NativeBackward = Callable[[Tensor, Tensor, Tensor], LayerGradients]
CustomBackwardFunction = Callable[[NativeBackward, Tensor, Tensor, Tensor], LayerGradients]


def run_rule(
    rule: CustomBackwardFunction, name: str, layer_call: LayerCall, grad: Tensor, needs: Needs
) -> LayerGradients:
    """Return the gradients that ``rule`` gives the layer of the weight ``name``, or None for those not needed."""
    native = _Native(layer_call, needs)
    gradients = _checked_gradients(rule(native, grad, layer_call.input, layer_call.weight), name, layer_call, needs)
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
        if not is_dynamo_compiling() and (torch.is_grad_enabled() or backward_is_transformed(grad_output)):
            return backward((True, True, self._has_bias))  # a LazyTensor cannot follow those
        grad_input, grad_weight, grad_bias = backward((self._needs_input, self._needs_weight, self._has_bias))
        arguments = grad_output, input, weight
        if grad_input is None:
            grad_input = self._make_lazy(input, arguments, lambda: backward((True, False, False))[0])
        if grad_weight is None:
            grad_weight = self._make_lazy(weight, arguments, lambda: backward((False, True, False))[1])
        return grad_input, grad_weight, grad_bias

    def _make_lazy(self, like: Tensor, arguments: Sequence[Tensor], compute: Callable[[], Tensor | None]) -> Tensor:
        if is_dynamo_compiling():  # the compiler drops what is not read
            return cast(Tensor, compute())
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


def _checked_gradients(gradients: object, name: str, layer_call: LayerCall, needs: Needs) -> LayerGradients:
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


_CUSTOM_FUNCTION = "a custom autograd function"
_CASTS = {"to", "type_as", "float", "double", "half", "bfloat16"}


class BackwardHandler(WeightHandler):
    """The handler of a weight that has either a ``backward_weight`` or a ``rule``."""

    def __init__(
        self,
        name: str,
        weight: Tensor,
        step_context: StepContext | None,
        *,
        backward_weight: Tensor | None = None,
        rule: CustomBackwardFunction | None = None,
    ) -> None:
        self._name = name
        self.weight = weight
        self._step_context = step_context
        self._backward_weight = backward_weight
        self._rule = rule
        self._started_with_grad = torch.is_grad_enabled()

    def ruled_weight(self) -> Tensor:
        tensor = RuledWeight.of(self)
        if not is_dynamo_compiling():
            with without_overrides():
                node = tensor.grad_fn
            if node is not None:  # only a use that nothing has seen goes through it, as in an extension's kernel
                node.register_prehook(partial(_refuse_use, self._name, _CUSTOM_FUNCTION))
        return tensor

    def apply(self, layer_call: LayerCall) -> Tensor | None:
        operation, input, _, bias, _ = layer_call
        if isinstance(operation, Embedding):
            if self._rule is not None:
                _refuse_use(self._name, "embedding")
            return None  # token ids get no gradient, so the backward weight is not needed
        layer = _LayerSpec(self._name, operation, self._rule, self._step_context)
        weight = like_input(self.weight, input)
        if not is_dynamo_compiling():
            return _LayerWithRule.apply(layer, input, weight, bias, self._backward_weight)
        # The compiler takes no tensor twice, and ``backward=lambda w: w`` may give the weight itself.
        backward_weight = None if self._backward_weight is None else self._backward_weight.detach()
        output = _LayerWithRule.apply(layer, input, weight, bias, backward_weight)
        name_last_function(f"the backward rule of {self._name!r}")
        return output

    def after_other_use(self, func: TorchFunction, args: Args, kwargs: Kwargs, result: PyTree) -> object:
        """Raise if ``func`` has computed with the weight, because its backward pass would ignore the rule."""
        name = operation_name(func)
        # Grad mode is off inside a custom Function's forward, which gets a backward pass all the same.
        in_function = self._started_with_grad and not is_dynamo_compiling() and in_autograd_function()
        if name in ("detach", "data", "grad") or not (torch.is_grad_enabled() or in_function):
            return result
        if name in ("split", "chunk") and args[0] is self.weight:  # as cross-attention does with in_proj_weight
            backward = self._backward_weight
            parts = [None] * len(result) if backward is None else func(backward, *args[1:], **kwargs)
            return tuple(self._for_part(*pair) for pair in zip(result, parts, strict=True))
        if name in _CASTS and args[0] is self.weight and result.is_floating_point():
            return self._for_part(result, None if self._backward_weight is None else self._backward_weight.to(result))
        if uses_values(self.weight, name, args, result):
            _refuse_use(self._name, _CUSTOM_FUNCTION if in_function else name)
        return result

    def _for_part(self, weight: Tensor, backward_weight: Tensor | None) -> Tensor:
        options: dict[str, Any] = {"backward_weight": backward_weight, "rule": self._rule}
        return BackwardHandler(self._name, weight, self._step_context, **options).ruled_weight()


def _refuse_use(name: str, operation: str, *_: object) -> NoReturn:
    # From torch 2.14, this error comes before the one that names a reentrant checkpoint.
    hint = " If that is a checkpoint, pass use_reentrant=False." if operation == _CUSTOM_FUNCTION else ""
    raise RuntimeError(
        f"{name!r} has a backward rule, but goes into {operation}, where the rule cannot be applied. Rules work in "
        f"linear and convolution calls. Use F.linear there, detach the weight, or leave it out of the selectors.{hint}"
    )


class UncoveredHandler(WeightHandler):
    """The handler of a matrix without feedback, such as an embedding, and of what is computed from it alone."""

    def __init__(self, name: str, weight: Tensor) -> None:
        self._name = name
        self.weight = weight

    def apply(self, layer_call: LayerCall) -> Tensor | None:
        if not isinstance(layer_call.operation, Embedding):
            self._refuse()
        return None

    def after_other_use(self, func: TorchFunction, args: Args, kwargs: Kwargs, result: PyTree) -> object:
        name = operation_name(func)
        if not torch.is_grad_enabled() or func in PARSERS or is_metadata_access(func) or name in ("detach", "data"):
            return result
        others = [each for each in tensors_in(args) if each is not self.weight and each.dim()]
        if name in PRODUCTS and any(each.requires_grad for each in others):
            self._refuse()
        # A lookup, a batch of learned tokens and a sum with the input are activations. A masked weight is none.
        is_masked = (
            name == "mul" and result.shape == self.weight.shape and not any(each.requires_grad for each in others)
        )
        if (others and not is_masked and name not in _CASTS) or name in ("expand", "repeat"):
            return result
        if not reads_values(self.weight, name, args):
            return result
        return tuple(map(self._follow, result)) if type(result) is tuple else self._follow(result)

    def _follow(self, value: object) -> object:
        is_matrix = type(value) is Tensor and value.dim() > 1 and value.is_floating_point()
        return RuledWeight.of(UncoveredHandler(self._name, cast(Tensor, value))) if is_matrix else value

    def _refuse(self) -> NoReturn:
        glob = ".".join("*" if key.isdigit() else key for key in self._name.split("."))
        raise RuntimeError(
            f"{self._name!r} is used as a layer's weight, but feedback_alignment did not recognise it as one, so "
            "errors would travel back through it as usual. Name all that is to get feedback, by the layers' classes "
            f"and by globs, as in fp.feedback_alignment(model, nn.Linear, {glob!r}). With selectors, nothing else is "
            "checked."
        )


@dataclass(eq=False)
class _LayerSpec:
    """What the backward pass needs apart from tensors. Keeping the handler would keep its tensors alive too."""

    name: str
    operation: Operation
    rule: CustomBackwardFunction | None
    step_context: StepContext | None


@with_cached_signature
class _LayerWithRule(torch.autograd.Function):
    """A layer's operation, whose backward pass uses ``layer.rule`` or else ``backward_weight``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        layer: _LayerSpec, input: Tensor, weight: Tensor, bias: Tensor | None, backward_weight: Tensor | None
    ) -> Tensor:
        # The result may be a view, and autograd forbids in-place operations on a view that a Function has made.
        return layer.operation.forward(input, weight, bias).detach()

    @staticmethod
    def setup_context(
        ctx: Context, inputs: tuple[_LayerSpec, Tensor, Tensor, Tensor | None, Tensor | None], output: Tensor
    ) -> None:
        ctx.layer, input, weight, bias, backward_weight = inputs
        ctx.save_for_backward(input, weight, bias, backward_weight)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: _LayerSpec = ctx.layer
        input, weight, bias, backward_weight = ctx.saved_tensors
        _, needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        needs = needs_input, needs_weight, needs_bias
        if not backward_rule_applies(layer.step_context):
            gradients = layer.operation.backward(grad, input, weight, needs)
        elif layer.rule is None:
            # Only the input's gradient depends on the weight, so one call gives all three.
            gradients = layer.operation.backward(grad, input, backward_weight.to(weight.dtype), needs)
        else:
            gradients = run_rule(layer.rule, layer.name, LayerCall(layer.operation, input, weight, bias), grad, needs)
        guarded = [refuse_second_derivative(gradient, layer.step_context, input, weight) for gradient in gradients]
        return None, *guarded, None
