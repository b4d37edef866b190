"""``fp.call``: run a flat model with any vector."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._call import scope
from .._call.buffers import check_buffers
from .._messages import describe, did_you_mean
from .._torch.modules import buffer_slots, place_of
from .._torch.types import Args, Kwargs
from .._undo import Attributes, UndoStack, run_with_undo
from .flat_module import FlatModule, runnable_of, state_of
from .state import CallRequest, FlatState


def call(
    model: nn.Module,
    vector: Tensor,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    buffers: MutableMapping[str, Tensor] | None = None,
    method: str | None = None,
) -> Any:
    """Run ``model`` with the weights in ``vector``, differentiably, and leave the model as it was.

    It runs through ``torch.func.functional_call``, and so do the model's checkpoints and custom backwards later on.

    Args:
        model: A FlatModule, or DataParallel or DistributedDataParallel around one.
        vector: Weights in the order of ``net.layout``, with the dtype and device of ``net.flat_param``.
        args: The positional arguments, as a tuple. None is no argument, and anything else is the only one.
        kwargs: The keyword arguments.
        buffers: Some or all buffers, keyed as ``net.module.named_buffers()``, to use in place of the model's.
            They are updated as the model's own would be. The model's own never are.
        method: The name of a method to run in place of ``forward``, such as ``"generate"``.

    >>> net = fp.flatten(nn.Linear(2, 1))
    >>> fp.call(net, torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 100.0]))
    tensor([213.])
    """
    net = _flat_module_in(model)
    state_of(net).check_vector(vector)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict, got {describe(kwargs)}. Several inputs go in one tuple: "
            "fp.call(net, vector, (x, y))."
        )
    if not isinstance(args, tuple):
        args = () if args is None else (args,)
    if scope.current().step_context is not None and isinstance(model, DistributedDataParallel):
        model = net  # inner gradients stay on their rank, and DDP must see one forward pass per backward
    request = CallRequest(vector, True, buffers, method)
    return run_with_undo(_call_with_request, model, net, request, args, dict(kwargs or {}))


def _call_with_request(
    undo: UndoStack, model: nn.Module, net: FlatModule, request: CallRequest, args: Args, kwargs: Kwargs
) -> object:
    """Leave ``request`` where ``net`` will find it, and call ``model``, so that its hooks and its wrapper run."""
    flat_state = state_of(net)
    flat_state.lock.acquire(undo)
    if request.buffers is not None:
        check_buffers(flat_state.module, request.buffers)
    if request.method is not None:
        _check_method(runnable_of(net), request.method)
    flat_state.requests.set(undo, pending=request, claimed=None)
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        _register_for_replicas(undo, flat_state, request)
    elif request.method is not None and model is net:
        return flat_state.run(CallRequest(), runnable_of(net), args, kwargs)  # forward hooks are not for other methods
    return model(*args, **kwargs)


def _register_for_replicas(undo: UndoStack, flat_state: FlatState, request: CallRequest) -> None:
    """DataParallel broadcasts only registered tensors, so register the vector and the buffers for this call."""
    step_context = scope.current().step_context
    if step_context is not None and step_context.replay_log is not None:
        raise RuntimeError(
            "mode='recompute' cannot replay DataParallel's threads exactly. Use mode='full', or "
            "DistributedDataParallel."
        )
    undo.set([(Attributes(flat_state.requests), "broadcasting", True)])
    undo.set([(flat_state.registry, "flat_param", request.vector)])
    for path, buffer in (request.buffers or {}).items():
        layer, key = place_of(flat_state.module, path)
        undo.set([(buffer_slots(layer), key, buffer)])


def _flat_module_in(model: object) -> FlatModule:
    net = model.module if isinstance(model, nn.DataParallel | DistributedDataParallel) else model
    if not isinstance(net, FlatModule):
        raise TypeError(
            f"model must be a FlatModule, or DataParallel or DistributedDataParallel around one, got "
            f"{describe(net)}. Pass what fp.flatten(model) returned; to compile, compile a function that uses fp.call."
        )
    return net


def _check_method(module: nn.Module, method: object) -> None:
    if not isinstance(method, str):
        raise TypeError(f"method must be the name of a method, got {describe(method)}.")
    owner, name = place_of(module, method)
    if not callable(getattr(owner, name, None)):
        raise ValueError(f"method {method!r} is not a method of {describe(module)}.{did_you_mean(method, dir(module))}")
