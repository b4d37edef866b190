"""How a model's layers keep their backward rules, and one run of a module with them.

The module that a rule is added to is its *root*. Each layer that the rule acts on, and each of their ancestors up to
the root, keeps an ``Attachment``. So whichever of them runs, also as a copy or under a new parent, a walk of its
submodules finds the rules again. A ``CallWithRules`` then *binds* each: it lets the rule replace weights and give them
handlers. On a flat model, that call runs inside the ``Call`` that supplies the weights.

There are two kinds of path. A rule, an ``Attachment`` and a ``Binding`` have paths from the rule's root, as they were
when it was added. A call has paths from the module that is being called.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from .._call.call import Call, current_scope, running_calls
from .._call.slots import ModuleLock, Slots
from .._call.step_context import StepContext
from .._changes import Assignment, Attributes, temporarily
from .._ops.handlers import refuse_backward
from .._ops.ruled import ATTACHMENTS, DerivedWeight, RuledParameter, RuledWeight, without_class
from .._split.sliced_weight import SlicedParameter, as_function_of_leaves, leaf_keys_of
from .._torch.autograd import without_overrides
from .._torch.compiler import allow_deep_tracing
from .._torch.distributed import fsdp_classes
from .._torch.modules import has_member, is_replica, join, key_of, split_path
from .._torch.transforms import under_transform
from .._torch.types import Args, PyTree
from .._torch.wrapper import ModuleWrapper


class BackwardRule(Protocol):
    """Changes every call of a model until it is removed."""

    priority: int  # rules are bound from the lowest to the highest
    needs_output: bool  # whether it works on the output of its root
    ends_with_unflatten: bool  # whether it was added to a flat model, and not to an ordinary module

    def buffers_by_layer(self) -> dict[str, list[str]]:
        """Map the path of each layer that it acts on to the paths of the buffers that this layer needs."""

    def bind(self, call: "CallWithRules", layers: Mapping[str, nn.Module], buffers: Mapping[str, Tensor]) -> None:
        """Change ``call``, which has not run yet. ``layers`` are the rule's layers that it includes, by path."""


@dataclass(eq=False)
class Attachment:
    """A rule, as one layer keeps it. Paths are from the rule's root."""

    rule: BackwardRule
    path: str  # of this layer
    own_buffers: list[str]
    # A tied weight's buffer is on just one of its layers. On the others, this maps the buffer's path to that layer.
    other_buffers: dict[str, nn.Module] = field(default_factory=dict)

    def arguments(self) -> Args:
        return self.rule, self.path, self.own_buffers, self.other_buffers


def attachments_of(layer: nn.Module) -> tuple[Attachment, ...]:
    return getattr(layer, ATTACHMENTS, ()) if is_dynamo_compiling() else vars(layer).get(ATTACHMENTS, ())


def attachments_in(module: nn.Module) -> list[tuple[nn.Module, Attachment]]:
    return [(layer, attachment) for layer in module.modules() for attachment in attachments_of(layer)]


def make_attachments(module: nn.Module, rule: BackwardRule) -> list[tuple[nn.Module, Attachment]]:
    """Return the attachment that each layer needs if ``rule`` is added to ``module``."""
    attachments: dict[nn.Module, Attachment] = {}
    for path, buffer_paths in rule.buffers_by_layer().items():
        attachment = attachments[module.get_submodule(path)] = Attachment(rule, path, [])
        for buffer_path in buffer_paths:
            owner_path, _ = split_path(buffer_path)
            if owner_path == path:
                attachment.own_buffers.append(buffer_path)
            else:
                attachment.other_buffers[buffer_path] = module.get_submodule(owner_path)
    # Now the ancestors. In reverse, children come before parents. With duplicates, a shared layer marks all of those.
    for path, layer in reversed(list(module.named_modules(remove_duplicate=False))):
        if layer not in attachments and any(child in attachments for child in layer.children()):
            attachments[layer] = Attachment(rule, path, [])
    return list(attachments.items())


def rule_buffer_paths(layers: Mapping[str, nn.Module]) -> list[str]:
    """Return the paths of the buffers that rules have added to ``layers``, which are given by path."""
    return [
        join(path, key_of(buffer_path))
        for path, layer in layers.items()
        for attachment in attachments_of(layer)
        for buffer_path in attachment.own_buffers
    ]


def layers_with_rules(module: nn.Module) -> dict[str, nn.Module]:
    """Return the layers whose rules a call of ``module`` binds, by their paths from ``module``.

    It leaves out what must start a call of its own. A wrapper supplies its weights only when it is called, and a rule
    that needs its root's output gets that of a call.
    """
    wrappers = ModuleWrapper, nn.DataParallel, DistributedDataParallel, *fsdp_classes()
    paths: dict[nn.Module, str] = {}
    pending = [("", module)]
    while pending:  # every call comes here, so it is one loop
        path, layer = pending.pop()
        attachments = attachments_of(layer)
        if path and (isinstance(layer, wrappers) or (attachments and _is_root_that_needs_output(attachments))):
            continue
        if attachments:
            paths.setdefault(layer, path)
        if layer._modules:
            prefix = f"{path}." if path else ""
            pending += [(prefix + key, child) for key, child in layer._modules.items() if child is not None][::-1]
    return {path: layer for layer, path in paths.items()}


def _is_root_that_needs_output(attachments: Sequence[Attachment]) -> bool:
    return any([each.rule.needs_output for each in attachments if not each.path])  # noqa: C419  (a list is faster)


class Binding(NamedTuple):
    """A rule, and the arguments for its ``bind``."""

    rule: BackwardRule
    layers: dict[str, nn.Module]
    buffers: dict[str, Tensor]


def bindings_of(layers: Mapping[str, nn.Module]) -> list[Binding]:
    """Return the rules of ``layers`` in order, each with the buffers as they are now."""
    bindings: dict[BackwardRule, Binding] = {}
    for layer in layers.values():
        for attachment in attachments_of(layer):
            if attachment.rule not in bindings:
                bindings[attachment.rule] = Binding(attachment.rule, {}, {})
            binding = bindings[attachment.rule]
            binding.layers[attachment.path] = layer
            for path in attachment.own_buffers:
                binding.buffers[path] = buffer_at(layer, path)
            for path, owner in attachment.other_buffers.items():
                # In a replica, ``owner`` is still the original layer, so the replica's own buffer comes first.
                binding.buffers.setdefault(path, buffer_at(owner, path))
    return sorted(bindings.values(), key=lambda binding: binding.rule.priority)


def buffer_at(owner: nn.Module, path: str) -> Tensor:
    """Return the buffer that a rule knows by ``path``, from the layer that has it."""
    buffer = owner._buffers[key_of(path)]
    assert buffer is not None
    return buffer


T = TypeVar("T")

_SHARED_KEY = object()  # the ``key`` of every CallWithRules, so ``latest_call`` tells them apart by module


class CallWithRules(Call):
    """Reads weights from their slots, lets the backward rules replace them, and runs ``module`` with the result.

    Args:
        layers: The layers whose rules it binds, by their paths from ``module``.
        bindings: Those rules.
    """

    def __init__(
        self, module: nn.Module, lock: ModuleLock, layers: Mapping[str, nn.Module], bindings: Sequence[Binding]
    ) -> None:
        self.path_of = {layer: path for path, layer in layers.items()}
        are_replicas = is_replica(module)
        # Most of ``layers`` only contain others. A DataParallel replica's parameters are not in ``_parameters``.
        with_weights = {path: layer for path, layer in layers.items() if layer._parameters or are_replicas}
        super().__init__(_SHARED_KEY, Slots(module, with_weights), lock, paths={}, weights={}, vector=None)
        self.other_tensors = {}  # a computed weight stays on its layer, as without rules
        self._paths_by_layer: dict[nn.Module, list[str]] = {}

        # These are for the rules to use, along with ``weights``.
        self.originals: dict[str, Tensor] = {}  # by name: each weight before any rule
        self.extra_assignments: list[Callable[[], Assignment]] = []  # made whenever the tensors are put in
        self.finishers: list[Callable[[PyTree], PyTree]] = []  # functions of the output
        for binding in bindings:
            binding.rule.bind(self, binding.layers, binding.buffers)

    def add_weights(self, places: Sequence[tuple[nn.Module, str]]) -> list[str]:
        """Take these slots of one weight into the call, and return its name. If they have been untied, each has one."""
        found: list[tuple[Tensor, str]] = []
        for layer, key in places:
            path = join(self.path_of[layer], key)
            if key not in layer._parameters and not has_member(layer, key):
                raise RuntimeError(
                    f"{path!r} has a substitute or a backward rule, but is no longer a parameter, as after pruning or "
                    "a parametrization. Call remove() on its handle."
                )
            self.slots.include(path)
            weight = self.slots.read(path)
            names = [name for tensor, name in found if tensor is weight]
            name = self.paths.get(path, names[0] if names else path)
            if not names:
                found.append((weight, name))
            if path not in self.paths:
                self.paths[path] = name
                self._paths_by_layer.setdefault(layer, []).append(path)
                # The plain tensor stands for a sliced weight's leaves too, so they leave the layer for this call.
                for leaf_key in leaf_keys_of(layer, key):
                    self.other_tensors[join(self.path_of[layer], leaf_key)] = None
            if name not in self.weights:
                self.originals[name] = self.weights[name] = _as_plain_tensor(weight)
        return [name for _, name in found]

    def run(self, forward: Callable[[], PyTree]) -> PyTree:
        if is_dynamo_compiling():  # it cannot follow ``running_calls``
            allow_deep_tracing()
            with temporarily([(Attributes(_traced), "calls", (*_traced.calls, self))]):
                return super().run(forward)
        output = super().run(forward)
        for finish in self.finishers:
            output = finish(output)
        return output

    def run_layer(self, layer: nn.Module, forward: Callable[[], T]) -> T:
        """Return ``forward()``, which is that of ``layer``. Raise if it ran with other weights than this call's."""
        paths = self._paths_by_layer.get(layer)
        if paths is None or is_dynamo_compiling():
            return forward()
        weights = [self.weights[self.paths[path]] for path in paths]
        addresses = list(map(_address, weights))
        output = forward()
        for path, weight, address in zip(paths, weights, addresses, strict=True):
            if self.slots.read(path) is not weight or _address(weight) != address:
                raise RuntimeError(
                    f"{path!r} has a substitute or a backward rule, but it or its .data was replaced during the "
                    "forward pass. Edit it outside the forward pass; to compute with other values, use "
                    "fp.substitute(forward=). If functional_call replaced it, add the rule to the module that you "
                    "pass to functional_call."
                )
        return output

    def entered(self) -> AbstractContextManager[None]:  # type: ignore[override]
        # Only direct feedback has finishers. Inside a call of the model, that call's own will run.
        if self.finishers and covering_call(self.slots.module) is None:
            raise RuntimeError(
                "direct_feedback needs the model's output, which unflatten_weight and unflattened_param never see. "
                "Call net(x, flat_param=w) instead."
            )
        return super().entered()

    def _assignments_outside_slots(self, tensors: Mapping[str, Tensor]) -> list[Assignment]:
        return [*super()._assignments_outside_slots(tensors), *(make() for make in self.extra_assignments)]

    def _needs_higher_order(self) -> bool:
        return False  # under a transform, an ordinary model keeps its kernels


def _as_plain_tensor(weight: Tensor) -> Tensor:
    if type(weight) is SlicedParameter:
        return as_function_of_leaves(weight)
    return without_class(weight) if type(weight) in (RuledParameter, DerivedWeight) else weight


def _address(weight: Tensor) -> int:
    """Return a number that ``weight.data = ...`` changes, or 0 for a tensor whose pointer cannot be read."""
    plain = weight.handler.weight if type(weight) is RuledWeight else weight
    with without_overrides():
        return plain.data_ptr() if type(plain) is Tensor and not under_transform() else 0


class _TracedCalls:
    calls: tuple[CallWithRules, ...] = ()


_traced = _TracedCalls()  # only the compiler's own view of it ever has any


def covering_call(layer: nn.Module) -> CallWithRules | None:
    """Return the running call that has bound the rules of ``layer``, if there is one."""
    if is_dynamo_compiling():
        return next((call for call in _traced.calls if layer in call.path_of), None)
    for call in reversed(running_calls()):
        if not isinstance(call, CallWithRules) or layer not in call.path_of:
            continue
        # A worker thread that runs a sublayer joins the call. Another thread that calls the same module needs its own.
        if layer is not call.slots.module or call in current_scope().calls:
            return call
    return None


# A gradient that a rule has made may be differentiated again. In ``unroll``, the rule computes only the inner step's
# gradient. Any later backward pass differentiates that step, so it uses the layer's true derivative. Outside ``unroll``
# the two kinds of pass cannot be told apart, so the second derivative raises an error.


_MESSAGE = (
    "a gradient made by a backward rule is being differentiated, which is defined only inside fp.unroll. Take "
    "the inner steps with fp.unroll, or remove the rule's handle."
)


def backward_rule_applies(step_context: StepContext | None) -> bool:
    """Return whether the running backward pass should use the rule of a call made in ``step_context``."""
    return step_context is None or step_context.is_inner_pass


def refuse_second_derivative(
    gradient: Tensor | None, step_context: StepContext | None, *sources: Tensor
) -> Tensor | None:
    """Return ``gradient``, which a rule made from ``sources``. Outside ``unroll``, differentiating it will raise."""
    if gradient is None or step_context is not None or not torch.is_grad_enabled():
        return gradient
    return refuse_backward(gradient, _MESSAGE, *sources)
