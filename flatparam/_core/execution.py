"""A FlatModule's forward pass: choose the weights and buffers, bind them, run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch.modules import parameter_slots, place_of
from .._torch.transforms import traced, version
from . import scope
from .binding import Binding, Overlay
from .buffers import starting_values, working_copies, write_back
from .ddp_check import check_synchronised
from .gate import Request
from .messages import describe

if TYPE_CHECKING:
    from .flat_module import FlatModule

_OWN_WEIGHTS = Request()


def forward(net: FlatModule, args: tuple[Any, ...], kwargs: dict[str, Any], default: Request = _OWN_WEIGHTS) -> Any:
    if is_dynamo_compiling() and net._overlays:
        return torch.compiler.disable(forward)(net, args, kwargs, default)  # the compiler would drop the rules
    net._check_usable("run")
    gate = net._gate
    with gate.locked():
        pending, gate.request = gate.request, None  # a call nested in this one makes its own
        try:
            request = default if pending is None else pending
            if gate.replica_scope is None:
                return _run(net, request, args, kwargs)
            with scope.entered(gate.replica_scope):
                return _run(net, _for_replica(net, request) if pending else request, args, kwargs)
        finally:
            gate.request = pending


def _for_replica(replica: FlatModule, request: Request) -> Request:
    """Swap the caller's tensors for the copies that DataParallel has put on this replica's device."""
    buffers = request.buffers and {name: replica._module.get_buffer(name) for name in request.buffers}
    return request._replace(vector=parameter_slots(replica)["flat_param"], buffers=buffers)


def _run(net: FlatModule, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    binding = bind(net, request, (args, kwargs))
    before = None if request.vector is None else version(request.vector)
    output = binding.run(request.method, args, kwargs)
    if request.vector is not None and version(request.vector) != before:
        raise RuntimeError(
            "the model's forward pass wrote into its weights, and so into the supplied vector. Make that "
            "operation out of place; for an embedding, drop max_norm."
        )
    if request.buffers and not (binding.step and binding.step.replaying):
        write_back(request.buffers, binding.others)
    if net._slots.computed and request.vector is None and not traced():
        net._slots.keep_computed(net._module, binding.others)
    return output


def bind(net: FlatModule, request: Request, inputs: Any) -> Binding:
    module, slots, gate = net._module, net._slots, net._gate
    constants = [name for overlay in net._overlays for name in overlay.constants]
    if gate.replica_scope is None and not running(net):
        check_synchronised(net)
        if not is_dynamo_compiling() and not (gate.census and gate.census.holds()):
            gate.census = slots.check_intact(module)
    if request.vector is None and net._split is not None:
        weights, routes = net._split.weights(parameter_slots(net))
    else:
        vector = net._vector if request.vector is None else request.vector
        weights, routes = slots.in_form(slots.layout.unpack(vector)), {}
    binding = Binding(module, slots, gate, weights)
    binding.routes, binding.constants, binding.pure = routes, constants, request.pure
    if request.pure:
        given = starting_values(request.buffers or {}, binding.step)
        binding.others.update(working_copies(module, given, constants, (request.vector, inputs)))
    elif request.buffers:
        binding.others.update(request.buffers)
    for overlay in net._overlays:
        overlay.bind(binding)
    return binding


def running(net: FlatModule) -> bool:
    """Whether this thread is inside a call of ``net``."""
    return any(call.module is net._module for call in scope.current().calls)


def check_vector(net: FlatModule, vector: object, argument: str = "vector") -> None:
    own = net._vector
    if not isinstance(vector, Tensor):
        raise TypeError(f"{argument} must be a tensor, got {describe(vector)}. net.layout.pack(...) makes one.")
    if vector.shape != own.shape:
        fix = "For a batch of vectors, use torch.vmap." if vector.dim() > 1 else "See net.layout.shapes."
        raise ValueError(f"{argument} must have shape {tuple(own.shape)}, got {tuple(vector.shape)}. {fix}")
    if vector.dtype != own.dtype:
        raise TypeError(
            f"{argument} is {vector.dtype} but the model is {own.dtype}. Convert one of them: "
            f"{argument}.to({own.dtype}) or net.to({vector.dtype})."
        )
    if vector.device != own.device and net._gate.replica_scope is None:
        raise ValueError(
            f"{argument} is on {vector.device} but the model is on {own.device}. Move one of them: "
            f"{argument}.to('{own.device}') or net.to('{vector.device}')."
        )


def remove_overlay(net: FlatModule, overlay: Overlay) -> None:
    if overlay in net._overlays:
        net._overlays.remove(overlay)
        for name in overlay.constants:
            delattr(*place_of(net._module, name))
