"""One drop-in replacement for two classes called ``ReparamModule``, so that existing code can switch in one line.

"The wrapper" is that of SsnL/PyTorch-Reparam-Module. The other is the base class of SsnL/dataset-distillation.

A subclass of the second builds its own layers and defines its own ``forward``. A FlatModule wraps one module, and such
a subclass has none to wrap. So it gets an empty ``LayerContainer``, and every layer, tensor and attribute that it
assigns to itself is stored there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import init

from ._call.buffers import check_buffers
from ._changes import temporarily
from ._flat.module import FlatModule, call, runner_of
from ._flat.runner import CallRequest
from ._selection.layout import aliases
from ._torch.modules import INTERNALS, OVERRIDDEN, has_member, place_of, split_path
from ._torch.trees import is_inexact
from ._torch.types import Args, Kwargs, PyTree

__all__ = ["ReparamModule"]


# Methods whose names an existing subclass may use for a layer or a tensor.
_SHADOWABLE_METHODS = "mask", "mask_grad", "merge", "reset", "split", "trace", "unflatten"
# Attributes that torch expects on the module itself.
_TORCH_ATTRIBUTES = INTERNALS | OVERRIDDEN | {"_is_replica", "_former_parameters"}


class LayerContainer(nn.Module):
    """Holds a subclass's layers, so that they are flattened, saved and replicated as usual. It is never called."""


def container_of(net: nn.Module) -> LayerContainer | None:
    """Return the container of ``net``, or None if it wraps an ordinary module."""
    if not (is_dynamo_compiling() or vars(net)):  # nn.Module.__init__ has not run yet
        return None
    module = net._modules.get("module")
    return module if isinstance(module, LayerContainer) else None


class _ShadowableMethod:
    """A descriptor for a method that a layer or tensor of the same name hides, such as a ``mask`` buffer."""

    def __init__(self, name: str, method: Callable[..., object]) -> None:
        self._name = name
        self._method = method

    def __get__(self, net: nn.Module | None, cls: type) -> object:
        container = None if net is None else container_of(net)
        if container is not None and _holds(container, self._name):
            return getattr(container, self._name)
        return self._method.__get__(net, cls)


class ContainerBackedModule(FlatModule):
    """A FlatModule that forwards attribute access to its ``LayerContainer``, if it has one."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("flatparam."):
            return
        for name in _SHADOWABLE_METHODS:
            method = getattr(cls, name)
            if getattr(method, "__module__", "").startswith("flatparam."):  # the user has not overridden it
                setattr(cls, name, _ShadowableMethod(name, method))

    def __getattr__(self, name: str) -> Any:
        container = container_of(self)
        if container is not None and _holds(container, name):
            return getattr(container, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        has_container = container_of(self) is not None
        if has_container and name == "flat_w" and self._runner is not None:
            name = "flat_param"
        if has_container and self.__goes_to_container(name, value):
            setattr(self.__owner_for(name), name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        container = container_of(self)
        if container is not None and _holds(container, name):
            delattr(container, name)
        else:
            super().__delattr__(name)

    def __goes_to_container(self, name: str, value: object) -> bool:
        if name == "module" and self._runner is not None and runner_of(self).replica_scope:
            return False  # DataParallel is giving a replica its container
        if self._manages(name):
            return False
        return isinstance(value, nn.Module | nn.Parameter | nn.Buffer) or _is_free_name(type(self), name)

    def __owner_for(self, name: str) -> nn.Module:
        """Return the module on which to register a member called ``name``."""
        container = container_of(self)
        if container is None:
            return self
        if not _is_free_name(type(self), name):
            raise ValueError(f"{name!r} cannot name a layer or tensor: {type(self).__name__} uses it. Rename it.")
        return container

    def _runnable(self) -> nn.Module:
        return super()._runnable() if container_of(self) is None else self

    def add_module(self, name: str, module: nn.Module | None) -> None:
        nn.Module.add_module(self.__owner_for(name), name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        nn.Module.register_parameter(self.__owner_for(name), name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        nn.Module.register_buffer(self.__owner_for(name), name, tensor, persistent)

    def get_buffer(self, target: str) -> Tensor:
        container = container_of(self)
        owner = container if container is not None and has_member(container, target) else self
        return nn.Module.get_buffer(owner, target)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        container = container_of(self)
        return nn.Module.named_children(self if container is None else container)


def _is_free_name(cls: type, name: str) -> bool:
    """Return whether an instance of ``cls`` can keep an attribute called ``name`` in its container."""
    return name not in _TORCH_ATTRIBUTES and (name in _SHADOWABLE_METHODS or not hasattr(cls, name))


def _holds(container: LayerContainer, name: str) -> bool:
    """Return whether ``container`` has a layer, a tensor or an attribute of the user's called ``name``."""
    return has_member(container, name) or (name in vars(container) and name not in _TORCH_ATTRIBUTES)


# In dataset-distillation, every call goes through these methods, so a subclass's overrides of them must run.
_CALL_METHODS = "forward_with_param", "unflatten_weight"

Buffers = Sequence[Tensor] | Mapping[str, Tensor]


class InitOptions(Protocol):
    """The part of dataset-distillation's ``state`` that ``reset`` reads."""

    init: str
    init_param: float


class ReparamModule(ContainerBackedModule):
    """A FlatModule with the interface of the ``ReparamModule`` wrapper and of the dataset-distillation base class.

    As in those, the vector holds frozen parameters too, and a call with another vector still updates the model's
    buffers. It loads checkpoints keyed ``flat_param`` or ``flat_w``, and saves them with the model's own keys.

    >>> net = fp.compat.ReparamModule(nn.Linear(2, 1))
    >>> net(torch.ones(2), flat_param=torch.tensor([1.0, 2.0, 3.0]))
    tensor([6.])

    A subclass passes no ``module``. It builds its layers, which are flattened when its ``__init__`` returns.

    >>> class Net(fp.compat.ReparamModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.fc = nn.Linear(2, 1)
    ...     def forward(self, x):
    ...         return 10 * self.fc(x)
    >>> Net().forward_with_param(torch.ones(2), torch.tensor([1.0, 2.0, 3.0]))
    tensor([60.])
    """

    def __init__(self, module: nn.Module | None = None) -> None:
        if module is None and type(self) is not ReparamModule:
            nn.Module.__init__(self)
            self._modules["module"] = LayerContainer()
        else:
            super().__init__(module)  # type: ignore[arg-type]  # FlatModule reports a missing module

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Wrap the subclass's ``__init__``, so that the layers are flattened when it returns."""
        super().__init_subclass__(**kwargs)
        initialise = cls.__init__

        @wraps(initialise)
        def initialise_and_flatten(self: ReparamModule, /, *args: PyTree, **kwargs: PyTree) -> None:
            initialise(self, *args, **kwargs)
            if type(self).__init__ is not initialise_and_flatten:
                return  # the __init__ of a further subclass is still running, and may add layers
            container = container_of(self)
            if container is None:
                return
            # dataset-distillation passes its options first, and expects the model on their device.
            options = next(iter((*args, *kwargs.values())), None)
            device = getattr(options, "device", None)
            if isinstance(device, str | torch.device):
                container.to(device)
            self._take_over(container)

        cls.__init__ = initialise_and_flatten  # type: ignore[method-assign,assignment]

    @staticmethod
    def _belongs_in_vector(parameter: Tensor) -> bool:
        return is_inexact(parameter)

    @property
    def param_numel(self) -> int:
        """The length of the vector."""
        return self.layout.numel

    @property
    def flat_w(self) -> Tensor:
        """``flat_param`` or, within ``fp.call``, the vector that it was given."""
        running = runner_of(self).running()
        if running is not None and running.copies_buffers and running.vector is not None:
            return running.vector
        return self.flat_param

    def get_param(self, clone: bool = False) -> Tensor:
        """Return ``flat_w``, or with ``clone`` a copy of it that is a leaf."""
        vector = self.flat_w
        return vector.detach().clone().requires_grad_(vector.requires_grad) if clone else vector

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        if container_of(self) is None:
            return super().__call__(*args, **kwargs)
        if self._runner is None:  # called from __init__, for example to find a layer's input size
            return nn.Module.__call__(self, *args, **kwargs)
        overridden = any(getattr(type(self), name) is not getattr(ReparamModule, name) for name in _CALL_METHODS)
        return self.__run(self, args, kwargs, method="_call_through_overrides" if overridden else None)

    def forward(
        self, /, *args: object, flat_param: Tensor | None = None, buffers: Buffers | None = None, **kwargs: object
    ) -> PyTree:
        """Run with ``flat_param``, and with ``buffers`` in the order of ``module.buffers()``, where given.

        Under DataParallel, ``flat_param`` has one row per device. One of another dtype runs in that dtype.
        """
        return self.__run(runner_of(self).module, args, {"flat_param": flat_param, "buffers": buffers, **kwargs})

    def __run(self, module: nn.Module, args: Args, kwargs: Kwargs, method: str | None = None) -> PyTree:
        """Call ``module``, or its ``method``. The ``flat_param`` and ``buffers`` in ``kwargs`` are taken out first."""
        runner = runner_of(self)
        flat_param = kwargs.pop("flat_param", None)
        buffers = kwargs.pop("buffers", None)
        if flat_param is not None and runner.replica_scope and not (args or kwargs):
            raise ValueError(
                "the batch is shorter than the number of devices, so a row of flat_param came without an "
                "input. Use fp.call(parallel_net, vector, x), which needs no rows."
            )
        request = CallRequest(self._as_vector(flat_param), buffers=self._buffers_by_name(buffers), method=method)
        return runner.run(request, module, args, kwargs)

    def _call_through_overrides(self, inp: PyTree) -> PyTree:
        running = runner_of(self).running()
        vector = self.flat_w if running is None or running.vector is None else running.vector
        return self.forward_with_param(inp, vector)

    def forward_with_param(self, inp: PyTree, new_w: Tensor) -> PyTree:
        """Return ``self(inp, flat_param=new_w)``."""
        if container_of(self) is None:
            return self(inp, flat_param=new_w)
        if type(self).unflatten_weight is ReparamModule.unflatten_weight:
            return self.__run(self, (inp,), {"flat_param": new_w})
        with self.unflatten_weight(new_w):
            return nn.Module.__call__(self, inp)

    def reset(self, state: InitOptions, inplace: bool = True) -> Tensor:
        """Draw new weights as dataset-distillation's ``state.init`` and ``state.init_param`` say.

        Return ``flat_w`` or, if not ``inplace``, a new vector, leaving the model as it is.
        """
        initialise = make_initialiser(state.init, state.init_param)
        vector = self.flat_w if inplace else self.get_param(clone=True).requires_grad_()
        with torch.no_grad(), ReparamModule.unflatten_weight(self, vector):
            self.apply(initialise)
        return vector

    def unflatten_weight(self, flat_w: Tensor) -> AbstractContextManager[None]:
        """Return a context in which the layers hold views of ``flat_w``."""
        return self.__in_call(CallRequest(self._as_vector(flat_w)))

    def unflattened_param(self, flat_param: Tensor) -> AbstractContextManager[None]:
        """The wrapper's name for ``unflatten_weight``."""
        return self.unflatten_weight(flat_param)

    @contextmanager
    def __in_call(self, request: CallRequest) -> Iterator[None]:
        runner = runner_of(self)
        with runner.lock.held(), runner.new_call(request, ()) as call, call.entered():
            call_with_rules = runner.make_call_with_rules()
            with nullcontext() if call_with_rules is None else call_with_rules.entered():
                yield

    def replaced_buffers(self, buffers: Buffers) -> AbstractContextManager[None]:
        """Return a context in which the layers hold ``buffers``, given in the order of ``module.buffers()``."""
        return self.__with_buffers(self._buffers_by_name(buffers) or {})

    @contextmanager
    def __with_buffers(self, buffers: Mapping[str, Tensor]) -> Iterator[None]:
        runner = runner_of(self)
        places = [(*place_of(runner.module, name), buffer) for name, buffer in buffers.items()]
        with runner.lock.held(), temporarily([(layer._buffers, key, buffer) for layer, key, buffer in places]):
            yield

    @property
    def _buffer_infos(self) -> tuple[tuple[str, str, Tensor], ...]:
        """``(owner's path, key, buffer)`` for each buffer. Code written for the wrapper reads this name."""
        return tuple((*split_path(name), buffer) for name, buffer in self.module.named_buffers())

    def clear_views(self) -> None:
        """Drop what calls with other vectors have cached on the layers. The views themselves never outlast a call."""
        runner = runner_of(self)
        with runner.lock.held():
            runner.layers.caches.revert_supplied()

    def trace(self, example_input: Tensor | Sequence[PyTree], **trace_kwargs: object) -> Self:
        """Check that the model runs on ``example_input``, and return it unchanged.

        The original compiles to TorchScript here, which torch has deprecated. For speed, use ``torch.compile``.
        """
        with torch.no_grad():
            call(self, self.flat_param, example_input if isinstance(example_input, Tensor) else tuple(example_input))
        return self

    def unflatten(self) -> nn.Module:
        """Return the wrapped module, as any FlatModule does. A subclass that builds its own layers has none."""
        if container_of(self) is not None:
            raise RuntimeError(
                f"{type(self).__name__} defines its own forward, so there is no module to hand back. Load its "
                "state_dict into a class that has the same layers and subclasses nn.Module."
            )
        return super().unflatten()

    def _as_vector(self, flat_param: Tensor | None) -> Tensor | None:
        """Check ``flat_param``, and return it as a 1-D tensor. DataParallel gives each replica one row of a matrix."""
        if flat_param is None:
            return None
        if isinstance(flat_param, Tensor) and flat_param.dim() == 2 and len(flat_param) == 1:
            flat_param = flat_param[0]
        runner_of(self).check_vector(flat_param, "flat_param", any_dtype=True)
        return flat_param

    def _buffers_by_name(self, buffers: Buffers | None) -> dict[str, Tensor] | None:
        """Check ``buffers``, and return them as a new dict."""
        if buffers is None:
            return None
        module = runner_of(self).module
        if isinstance(buffers, Mapping):
            by_name = dict(buffers)
        else:
            names = [name for name, _ in module.named_buffers()]
            tensors = list(buffers)
            if len(tensors) != len(names):
                raise ValueError(
                    f"buffers must hold {len(names)} tensors, in the order of net.module.buffers(), got {len(tensors)}."
                )
            by_name = dict(zip(names, tensors, strict=True))
        check_buffers(module, by_name)
        return by_name

    def _migrate(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert a checkpoint of either original class, which holds one vector, to the model's own keys."""
        if self._runner is None:
            return state
        vector_keys = [key for key in ("flat_param", "flat_w") if key in state and key not in self.layout.shapes]
        if not vector_keys:
            return state
        key = vector_keys[0]
        vector = state.pop(key)
        if vector.shape != (self.layout.numel,):
            raise RuntimeError(
                f"size mismatch for {key}: the checkpoint has shape {tuple(vector.shape)} and this model needs "
                f"({self.layout.numel},). Build the model with the architecture that saved it."
            )
        if key == "flat_param":  # the wrapper saved the buffers under its child's name
            state = {name.removeprefix("module."): value for name, value in state.items()}
        weights = self.layout.unpack(vector.detach())
        return state | {alias: weights[name] for alias, name in aliases(self.layout).items()}


def make_initialiser(kind: str, scale: float) -> Callable[[nn.Module], None]:
    """Return a function for ``Module.apply``. Like the original, it recognises layers by their class name."""
    weight_inits: dict[str, Callable[[Tensor], Tensor] | None] = {
        "normal": partial(init.normal_, std=scale),
        "xavier": partial(init.xavier_normal_, gain=scale),
        "xavier_unif": partial(init.xavier_uniform_, gain=scale),
        "kaiming": partial(init.kaiming_normal_, a=scale),
        "kaiming_out": partial(init.kaiming_normal_, a=scale, mode="fan_out"),
        "orthogonal": partial(init.orthogonal_, gain=scale),
        "default": None,  # the layer's own reset_parameters()
    }
    if kind not in weight_inits:
        raise ValueError(
            f"state.init must be one of {list(weight_inits)}, got {kind!r}. Load other weights as a state_dict."
        )
    init_weight = weight_inits[kind]

    def initialise(layer: nn.Module) -> None:
        class_name = type(layer).__name__
        is_linear_or_conv = class_name == "Linear" or class_name.startswith("Conv")
        if not (is_linear_or_conv or "Norm" in class_name):
            return
        if (bias := getattr(layer, "bias", None)) is not None:
            init.zeros_(bias)
        if (weight := getattr(layer, "weight", None)) is None:
            return
        if not is_linear_or_conv:
            init.ones_(weight)
        elif init_weight is None:
            layer.reset_parameters()  # type: ignore[operator]
        else:
            init_weight(weight)

    return initialise
