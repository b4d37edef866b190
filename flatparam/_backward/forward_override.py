"""Have any call of a model, or of a part of it, run with the model's backward rules.

Each layer that has an ``Attachment`` gets an instance attribute ``forward``, a ``ForwardOverride``. The outermost one
that runs starts a ``CallWithRules``, and those below it join that call.

torch's forward hooks will not do. They cannot wrap the run in ``functional_call``, and after Ctrl-C, torch skips the
forward hook that would put the weights back.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NoReturn

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._call.call import current_scope
from .._call.slots import ModuleLock
from .._ops.ruled import ATTACHMENTS, RULES_ATTRIBUTE, set_rules
from .._torch import patches
from .._torch.compiler import never_compiled, run_while_compiling
from .._torch.copying import Addition, watch_custom_copies
from .._torch.distributed import running_ddp, unknown_buffers
from .._torch.modules import drop_hooks, key_of
from .._torch.types import Args, Kwargs, PyTree, TorchFunction
from .attachments import (
    Attachment,
    BackwardRule,
    CallWithRules,
    attachments_of,
    bindings_of,
    covering_call,
    layers_with_rules,
    rule_buffer_paths,
)
from .weight_rules import RulesOfSlot, Uncovered, WeightRule


def attach(layer: nn.Module, attachment: Attachment, buffers: Mapping[str, Tensor]) -> None:
    """Give ``layer`` the ``attachment``, and register those of ``buffers`` that it owns. This is safe to repeat."""
    # As buffers, a rule's tensors are saved, moved, replicated and broadcast with the model.
    for path in attachment.own_buffers:
        layer.register_buffer(key_of(path), buffers[path])
    # The layer must get only one override. If it has attachments, it has one, even where another library has wrapped
    # that out of sight. If it has an override but no attachments, Ctrl-C has stopped an earlier attempt.
    if not attachments_of(layer) and _override_of(layer) is None:
        vars(layer)["forward"] = ForwardOverride(layer, vars(layer).get("forward"))
    if attachment not in attachments_of(layer):
        set_attachments(layer, (*attachments_of(layer), attachment))


def set_attachments(layer: nn.Module, attachments: tuple[Attachment, ...]) -> None:
    """Give ``attachments`` to a layer that has their buffers and a ``ForwardOverride`` already."""
    if not any(isinstance(hook, _RedirectCopies) for hook in layer._forward_pre_hooks.values()):
        layer.register_forward_pre_hook(_RedirectCopies(layer))
    vars(layer)[ATTACHMENTS] = attachments
    _mark_weights(layer)
    patches.hook_parameter_registration(_mark_weight)
    watch_custom_copies(layer)


def detach(module: nn.Module, rules: Collection[BackwardRule]) -> None:
    """Take ``rules`` and their buffers from the layers of ``module``. This is safe to repeat."""
    for layer in module.modules():
        had_attachments = bool(attachments_of(layer))
        remaining = tuple(attachment for attachment in attachments_of(layer) if attachment.rule not in rules)
        for attachment in set(attachments_of(layer)) - set(remaining):
            for path in attachment.own_buffers:
                layer._buffers.pop(key_of(path), None)
        if remaining:
            vars(layer)[ATTACHMENTS] = remaining
        elif attachments_of(layer):
            _restore_forward(layer)
            del vars(layer)[ATTACHMENTS]
            watch_custom_copies(layer)
        if had_attachments:
            _mark_weights(layer)


def _mark_weights(layer: nn.Module) -> None:
    for key, parameter in dict.items(layer._parameters):
        _mark_weight(layer, key, parameter)


def _mark_weight(layer: nn.Module, key: str, parameter: Tensor | None) -> None:
    """Have the parameter ``key`` of ``layer`` know of its rules, if it has any, for its uses outside ``forward``."""
    if parameter is None or is_dynamo_compiling():
        return
    earlier = vars(parameter).get(RULES_ATTRIBUTE)
    rules = [
        each.rule
        for each in attachments_of(layer)
        if isinstance(each.rule, WeightRule) and each.rule.name_at(each.path, key)
    ]
    # Of a tied weight's layers, one with a real rule counts before one that is only checked.
    if any(not isinstance(rule, Uncovered) for rule in rules) or (rules and earlier is None):
        set_rules(parameter, RulesOfSlot(layer, key))
    elif not rules and earlier is not None and earlier.layer() is layer and earlier.key == key:
        set_rules(parameter, None)


def _override_of(layer: nn.Module) -> "ForwardOverride | None":
    forward = layer.forward
    return forward if isinstance(forward, ForwardOverride) else None


def _restore_forward(layer: nn.Module) -> None:
    drop_hooks(layer, lambda hook: isinstance(hook, _RedirectCopies))
    # If another library has since wrapped ``forward``, the override stays inside that wrapper, where it does nothing.
    if (override := _override_of(layer)) is not None:
        if override.previous is None:
            del vars(layer)["forward"]
        else:
            vars(layer)["forward"] = override.previous


def make_call_with_rules(
    module: nn.Module, lock: ModuleLock, *, has_rules: bool, records_for_replay: bool
) -> CallWithRules | None:
    """Return the call that binds the rules in ``module`` to the weights that it holds now, or None if it has none.

    Args:
        has_rules: False if the caller knows that there are none, which saves a walk of the module.
        records_for_replay: When ``mode="recompute"`` runs this step again, give it the rules of the first run, even if
            the user has removed them since. Only a flat model can ask for that. An ordinary model without rules has no
            override, so its second run never comes here.
    """
    layers = layers_with_rules(module) if has_rules else {}
    if not is_dynamo_compiling():
        for layer in layers.values():
            _give_own_override(layer)
    if layers:
        _check_buffers_known_to_ddp()
    bindings = bindings_of(layers)
    step_context = current_scope().step_context
    if records_for_replay and step_context is not None:
        first_layers, bindings = step_context.record_or_replay("backward rules", (layers, bindings))
        layers = layers | first_layers
    return CallWithRules(module, lock, layers, bindings) if layers else None


class _Redirection(threading.local):
    layer: nn.Module | None = None  # the copy that this thread's next call is to run


class ForwardOverride:
    """Stands in for the bound method ``layer.forward``, and runs it inside a ``CallWithRules``.

    Args:
        previous: The instance attribute ``forward`` that the layer had before, if any.
    """

    def __init__(self, layer: nn.Module, previous: TorchFunction | None) -> None:
        self._layer = weakref.ref(layer)  # a cycle would keep a dropped model alive until the next garbage collection
        self.previous = previous
        self._lock = ModuleLock()
        self._redirected = _Redirection()

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        return self._run(args, kwargs)

    def _run(self, args: Args, kwargs: Kwargs) -> PyTree:
        layer = self._redirected.layer
        if layer is None:
            layer = self.__self__
        else:
            self._redirected.layer = None
        forward = partial(self._original(layer), *args, **kwargs)
        if (call := covering_call(layer)) is not None:  # the override of a module above has started a call
            return call.run_layer(layer, forward)
        return self._start_call(layer, forward)

    # The compiler traces this whole, from its caller. After a graph break, the module runs eagerly.
    _run = never_compiled(_run, including_callees=True)

    def _start_call(self, layer: nn.Module, forward: Callable[[], PyTree]) -> PyTree:
        # Binding reads the weights from the layers. Without the lock, it could read those of another thread's call.
        with self._lock.held():
            call = make_call_with_rules(
                layer, self._lock, has_rules=len(attachments_of(layer)) > 0, records_for_replay=False
            )
            return forward() if call is None else call.run(partial(call.run_layer, layer, forward))

    def _original(self, layer: nn.Module) -> TorchFunction:
        """Return what ``layer.forward`` would be without this override."""
        return partial(type(layer).forward, layer) if self.previous is None else self.previous

    # A shallow copy of a layer, such as a DataParallel replica, has the same override object as the original. Calling
    # that would run the original layer, with the original's weights. So for the outermost copy, ``_RedirectCopies``
    # tells the override which layer is meant. The call that it starts gives the copies below it overrides of their own.

    def redirect(self, layer: nn.Module) -> None:
        """Have this thread's next call run ``layer``."""
        copy = None if layer is self._layer() else layer
        if copy is not self._redirected.layer:
            self._redirected.layer = copy

    def for_layer(self, layer: nn.Module) -> "ForwardOverride":
        """Return an override like this one that runs ``layer``."""
        return self if layer is self._layer() else ForwardOverride(layer, self.previous)

    # The attributes of a bound method. Trainer reads the signature, and Accelerate wraps ``__func__`` in autocast.

    @property
    def __self__(self) -> nn.Module:
        layer = self._layer()
        if layer is None:
            raise ReferenceError("this forward method has outlived its module. Keep a reference to the module.")
        return layer

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original(self.__self__))

    @property
    def __func__(self) -> TorchFunction:
        def forward(layer: nn.Module, /, *args: object, **kwargs: object) -> PyTree:
            return self.for_layer(layer)(*args, **kwargs)

        signature = self.__signature__
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return forward

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the forward of a module that has a backward rule or a substitute has no {name}. To export or script the "
            "module, first call remove() on the handle."
        )


class _RedirectCopies(Addition):
    """A forward pre-hook that tells the layer's override which layer is being called, the original or a copy.

    It cannot just give a copy a new override, because torch has looked ``forward`` up before it runs the hooks.
    """

    def __call__(self, layer: nn.Module, args: Args) -> None:
        if (override := _override_of(layer)) is not None:
            override.redirect(layer)

    __call__ = never_compiled(__call__, including_callees=True)


def _give_own_override(layer: nn.Module) -> None:
    """If ``layer`` is a shallow copy that shares the original's override, give it one that runs the copy."""
    if (override := _override_of(layer)) is not None:
        vars(layer)["forward"] = override.for_layer(layer)


def _check_buffers_known_to_ddp() -> None:
    if name := _first_buffer_unknown_to_ddp():
        raise RuntimeError(
            f"DistributedDataParallel does not know of {name!r}, so the ranks would drift apart. It was built before "
            "that backward rule was added, or while it was off. Wrap the model while the rule is on."
        )


@run_while_compiling  # a new rule makes the compiler trace again
def _first_buffer_unknown_to_ddp() -> str:
    ddp = running_ddp()
    paths = [] if ddp is None else unknown_buffers(ddp, rule_buffer_paths(dict(ddp.module.named_modules())))
    return paths[0] if paths else ""
