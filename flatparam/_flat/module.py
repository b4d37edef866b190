"""``flatten``, ``FlatModule`` and ``call``: the public face of a module whose weights are one vector."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from .._call.buffers import check_buffers
from .._call.call import current_scope
from .._call.carried_buffers import carried_buffers
from .._call.ddp import bypass_check, check_same_selection_in_ddp
from .._changes import Assignment, Attributes, temporarily
from .._errors import describe, did_you_mean
from .._selection.layout import Layout, check_disjoint
from .._selection.selectors import Selector, as_mask, resolve
from .._split.split import check_dtype
from .._torch.modules import place_of
from .._torch.wrapper import ModuleWrapper
from .checks import check_module, check_parameters, select_whole
from .runner import CallRequest, Runner
from .vector import GradMask


class FlatModule(ModuleWrapper):
    """A module whose trainable parameters are one vector, ``flat_param``. Make one with ``flatten``.

    It runs, moves, copies and pickles as any module does, and its ``state_dict`` is the original model's.

    >>> net = fp.flatten(nn.Linear(2, 1))
    >>> net.flat_param.shape, list(net.state_dict())
    (torch.Size([3]), ['weight', 'bias'])
    """

    # None until there is a module: a subclass of compat.ReparamModule builds its layers first.
    _runner: Runner | None = None

    def __init__(self, module: nn.Module, *, only: Selector | Sequence[Selector] | None = None) -> None:
        super().__init__()
        self._take_over(module, only)

    def _take_over(self, module: nn.Module, only: Selector | Sequence[Selector] | None = None) -> None:
        """Wrap ``module``, and move its parameters, or ``only`` some, into a new vector."""
        check_module(module)
        parameters = {name: p for name, p in module.named_parameters() if self._belongs_in_vector(p)}
        if only is not None:
            parameters = select_whole(module, parameters, only)
        check_parameters(module, parameters)
        self._modules["module"] = module
        self.training = module.training
        self._runner = Runner(self._modules, self._parameters)
        self._runner.flatten(parameters)

    @staticmethod
    def _belongs_in_vector(parameter: Tensor) -> bool:
        """Return whether ``parameter`` goes into the vector."""
        return parameter.requires_grad

    @property
    def flat_param(self) -> Tensor:
        """The trainable parameters in ``named_parameters()`` order, row-major, tied weights once.

        It is an ``nn.Parameter``. After ``split`` it is a copy of the weights that is a function of the leaves, so
        gradients that reach it go on to them. Writes to it reach the weights at the next use of this object.
        """
        return runner_of(self).flat_param()

    @property
    def layout(self) -> Layout:
        """Where each parameter lies in the vector."""
        return runner_of(self).vector.layout

    @property
    def module(self) -> nn.Module:
        """The wrapped module. It gives the current weights' results; a backward pass through it raises."""
        runner = runner_of(self)
        runner.sync()
        return runner.module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        runner = runner_of(self)
        # The request from fp.call is claimed before the hooks run, because one of them may call the model too.
        with runner.lock.held(), runner.requests.claiming():
            return nn.Module.__call__(self, *args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run exactly the wrapped module's forward pass, buffer updates included."""
        runner = runner_of(self)
        return runner.run(CallRequest(), runner.module, args, kwargs)

    def mask(self, *selectors: Selector) -> Tensor:
        """Return a bool vector that is True at the selected entries. Combine masks with ``|``, ``&`` and ``~``.

        Args:
            selectors: Those of ``fp.split``, or bool vectors.

        >>> net = fp.flatten(nn.Linear(2, 1))
        >>> net.mask("bias", fp.select("weight")[0, 0])
        tensor([ True, False,  True])
        """
        runner = runner_of(self)
        pieces = resolve(selectors, self.layout, runner.module)
        return as_mask(pieces, self.layout.numel, runner.vector.parameter.device)

    def mask_grad(self, *selectors: Selector) -> None:
        """From now on, keep ``flat_param.grad`` exactly zero outside the selection. ``"*"`` lifts the mask.

        Weight decay and momentum still move entries whose gradient is zero; ``MaskedOptimizer`` does not.

        Args:
            selectors: Those of ``fp.split``, or bool vectors.

        >>> net = fp.flatten(nn.Linear(2, 1))
        >>> net.mask_grad("bias")
        >>> net(torch.ones(2)).backward()
        >>> net.flat_param.grad
        tensor([0., 0., 1.])
        """
        runner = runner_of(self)
        runner.check_usable("mask_grad", allow_split=False)
        frozen = ~self.mask(*selectors)
        vector = runner.vector
        if vector.grad_mask is not None:
            vector.grad_mask.detach()
        vector.grad_mask = GradMask(frozen) if frozen.any() else None
        if vector.grad_mask is not None:
            vector.grad_mask.attach(vector.parameter)

    def split(self, *selectors: Selector, dtype: torch.dtype | None = None) -> list[nn.Parameter]:
        """Make the selected entries the only trainable parameters, in place of any earlier split.

        It splits the wrapped module as ``fp.split`` does, and returns the leaves that ``fp.split`` would.

        Args:
            selectors: Those of ``fp.split``, or bool vectors.
            dtype: As in ``fp.split``.

        >>> net = fp.flatten(nn.Linear(4, 6))
        >>> [tuple(leaf.shape) for leaf in net.split(fp.select("weight")[:2], "bias")]
        [(2, 4), (6,)]
        """
        runner = runner_of(self)
        runner.check_usable("split")
        pieces = resolve(selectors, self.layout, runner.module)
        check_disjoint(pieces)
        check_dtype(dtype)
        return runner.start_split(pieces, dtype)

    def merge(self) -> None:
        """End a split, if there is one: ``flat_param`` is the one trainable parameter again.

        >>> net = fp.flatten(nn.Linear(2, 1))
        >>> leaves = net.split("bias")
        >>> net.merge()
        >>> [name for name, _ in net.named_parameters()]
        ['flat_param']
        """
        runner_of(self).merge()

    def unflatten(self) -> nn.Module:
        """Return the wrapped module as an ordinary one, with the current weights. This object cannot run again.

        >>> fp.flatten(nn.Linear(2, 1)).unflatten()
        Linear(in_features=2, out_features=1, bias=True)
        """
        runner = runner_of(self)
        runner.check_usable("unflatten")
        with runner.lock.held():
            runner.unflatten()
        return runner.module

    def extra_repr(self) -> str:
        if self._runner is None:
            return ""
        parameter = self._runner.vector.parameter
        split = "" if self._runner.split is None else ", split"
        return f"numel={self.layout.numel}, dtype={parameter.dtype}, device={parameter.device}{split}"

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """As in any module. During a split, the weights that are not selected stay frozen."""
        split = None if self._runner is None else self._runner.split
        unselected = set() if split is None else set(split.weights.values()) - set(split.leaves())
        for parameter in self.parameters():
            if parameter not in unselected:
                parameter.requires_grad_(requires_grad)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """As in any module, but ``fn`` meets each weight once: in its layer, and not again as ``flat_param``."""
        for child in self.children():
            child.apply(fn)
        if self._runner is None:
            fn(self)
        elif type(self).__module__.partition(".")[0] != "flatparam":  # a subclass is a part of the user's model
            with temporarily([(self._parameters, "flat_param", None)]):
                fn(self)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in any module."""
        super().zero_grad(set_to_none)
        if set_to_none and self._runner is not None and not is_dynamo_compiling():
            self._runner.vector.reached.clear()

    def _runnable(self) -> nn.Module:
        """Return the module whose ``forward`` and other methods ``fp.call`` runs."""
        return runner_of(self).module

    # The methods that ModuleWrapper asks for.

    def _before_traversal(self) -> None:
        if self._runner is not None:
            runner_of(self).sync()

    def _check_usable(self, action: str, allow_split: bool) -> None:
        runner_of(self).check_usable(action, allow_split=allow_split)

    def _synced(self) -> AbstractContextManager[object]:
        return nullcontext() if self._runner is None else runner_of(self).synced()

    def _manages(self, key: str) -> bool:
        return self._runner is not None and key == "flat_param"

    def _note_selection(self, owner: object, checksum: int) -> None:
        runner = runner_of(self)
        check_same_selection_in_ddp(runner, checksum)
        runner.selections[owner] = checksum

    def _prepare_replica(self, replica: Self) -> None:
        replica._runner = runner_of(self).replica(replica._modules, replica._parameters)

    # Attributes. Copying and pickling are in _formats.py.

    def __getattr__(self, name: str) -> Any:
        # Only Trainer reads this attribute. A subclass with its own forward has a signature that Trainer can use.
        if name == "accepts_loss_kwargs" and type(self).forward.__module__.startswith("flatparam."):
            raise TypeError(
                "transformers.Trainer chooses the loss's scale and labels by the model's class and signature, which a "
                "FlatModule hides. Give it the ordinary model, and choose what trains with fp.split(model, ...)."
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # fully_shard changes the class last. In a split model it has met no flat_param on the way.
        is_being_sharded = name == "__class__" and hasattr(value, "unshard")
        if not (self._manages(name) or is_being_sharded):
            super().__setattr__(name, value)
            return
        runner = runner_of(self)
        if runner.replica_scope:
            self._parameters[name] = value  # DataParallel is filling in a replica's parameters
            return
        # net.flat_param -= x assigns the tensor that it has read, which is allowed.
        if not (value is runner.vector.parameter if runner.split is None else runner.split.is_flat_param(value)):
            raise AttributeError(
                "flat_param cannot be replaced or sharded, because the module's layers share its memory. Copy into "
                "it under torch.no_grad(), or run another vector with fp.call(net, vector, ...). fully_shard "
                "can take frozen submodules, or the result of net.unflatten()."
            )


def runner_of(net: FlatModule) -> Runner:
    if net._runner is None:
        raise RuntimeError(
            f"{type(net).__name__} has no vector yet: it is made when __init__ returns. Until then, use the layers' "
            "own parameters."
        )
    return net._runner


def runnable_of(net: FlatModule) -> nn.Module:
    """Return the module whose ``forward`` and other methods ``fp.call`` runs."""
    return net._runnable()


def flatten(module: nn.Module, *, only: Selector | Sequence[Selector] | None = None) -> FlatModule:
    """Take ``module`` over, without copying it, so that its trainable parameters become one vector.

    Frozen parameters and buffers stay in the module. With mixed dtypes the vector has the widest, and each
    layer still sees its own. A module that is refused is left untouched.

    Args:
        module: Any module.
        only: Names or globs of the trainable parameters that the vector is to hold. The others stay ordinary ones:
            ``net.parameters()`` lists them, and they get gradients from ``net(x)``, ``call`` and ``unroll``.

    >>> net = fp.flatten(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)))
    >>> net.flat_param.shape
    torch.Size([13])
    >>> list(net.state_dict())
    ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    return FlatModule(module, only=only)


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
            They are updated as the model's own would be. The model's own never are. From ``unroll``'s
            ``carry``, running statistics have a meta-gradient.
        method: The name of a method to run in place of ``forward``, such as ``"generate"``.

    >>> net = fp.flatten(nn.Linear(2, 1))
    >>> fp.call(net, torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 100.0]))
    tensor([213.])
    """
    net = _flat_module_in(model)
    runner_of(net).check_vector(vector)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict, got {describe(kwargs)}. Several inputs go in one tuple: "
            "fp.call(net, vector, (x, y))."
        )
    if not isinstance(args, tuple):
        args = () if args is None else (args,)
    if isinstance(model, DistributedDataParallel) and (step_context := current_scope().step_context) is not None:
        step_context.ddp_check_hook = bypass_check(runner_of(net), model)
        model = net  # inner gradients stay on their rank, and DDP must see one forward pass per backward
    kwargs = dict(kwargs or {})
    request = CallRequest(vector, True, buffers, method)
    runner = runner_of(net)
    with runner.lock.held():
        if buffers is not None:
            check_buffers(runner.module, buffers)
        if method is not None:
            _check_method(runnable_of(net), method)
        # The request waits where net will find it. model is called as usual, so that its hooks and its wrapper run.
        with runner.requests.holding(pending=request, claimed=None):
            if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
                with _registered_for_replicas(runner, request):
                    return model(*args, **kwargs)
            if method is not None and model is net:  # forward hooks are not for other methods
                return runner.run(CallRequest(), runnable_of(net), args, kwargs)
            return model(*args, **kwargs)


def _registered_for_replicas(runner: Runner, request: CallRequest) -> AbstractContextManager[None]:
    """DataParallel broadcasts only registered tensors, so register the vector and the buffers for this call."""
    step_context = current_scope().step_context
    if step_context is not None and step_context.replay_log is not None:
        raise RuntimeError(
            "mode='recompute' cannot replay DataParallel's threads exactly. Use mode='full', or "
            "DistributedDataParallel."
        )
    if request.buffers and carried_buffers() is not None:
        raise RuntimeError(
            "DataParallel keeps one replica's buffers and no gradient through them, so they cannot go through carry=. "
            "Call the flat model itself, or use DistributedDataParallel."
        )
    assignments: list[Assignment] = [
        (Attributes(runner.requests), "broadcasting", True),
        (runner.registry, "flat_param", request.vector),
    ]
    for path, buffer in (request.buffers or {}).items():
        layer, key = place_of(runner.module, path)
        assignments.append((layer._buffers, key, buffer))
    return temporarily(assignments)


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
