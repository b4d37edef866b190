"""A stand-in for both forms of ``ReparamModule``, so that existing code can switch in one line."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._call.buffers import check_buffers
from .._model.call import call
from .._model.flat_module import state_of
from .._model.state import CallRequest
from .._slices.layout import aliases
from .._stored.names import stored
from .._torch.modules import buffer_slots, child_slots, place_of
from .._undo import UndoStack, undo_context
from .initialisers import initialiser
from .layer_container import ContainerBackedModule, LayerContainer, container_of

_STEPS_OF_A_CALL = "forward_with_param", "unflatten_weight"
Buffers = Sequence[Tensor] | Mapping[str, Tensor]


@stored("ReparamModule")
class ReparamModule(ContainerBackedModule):
    """A FlatModule with the interface of the ``ReparamModule`` wrapper and of the dataset-distillation base class.

    As there, the vector holds frozen parameters too, and a call with another vector still updates the model's
    buffers. Checkpoints keyed ``flat_param`` or ``flat_w`` load; those that it saves have the model's own keys.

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
        if module is not None or type(self) is ReparamModule:
            super().__init__(module)  # type: ignore[arg-type]
        else:
            nn.Module.__init__(self)
            child_slots(self)["module"] = LayerContainer()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        initialise = cls.__init__

        @wraps(initialise)
        def initialise_and_flatten(self: ReparamModule, /, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            if type(self).__init__ is initialise_and_flatten and (body := container_of(self)) is not None:
                # dataset-distillation passes its options first, and expects the model on their device.
                device = getattr(next(iter((*args, *kwargs.values())), None), "device", None)
                self._take_over(body.to(device) if isinstance(device, str | torch.device) else body)

        cls.__init__ = initialise_and_flatten  # type: ignore[method-assign,assignment]

    @staticmethod
    def _takes(parameter: Tensor) -> bool:
        return parameter.is_floating_point() or parameter.is_complex()

    @property
    def param_numel(self) -> int:
        """The length of the vector."""
        return self.layout.numel

    @property
    def flat_w(self) -> Tensor:
        """``flat_param`` or, within ``fp.call``, the vector that it was given."""
        running = state_of(self).running()
        return running.vector if running and running.pure and running.vector is not None else self.flat_param

    def get_param(self, clone: bool = False) -> Tensor:
        """``flat_w``, or with ``clone`` a copy of it that is a leaf of its own."""
        vector = self.flat_w
        return vector.detach().clone().requires_grad_(vector.requires_grad) if clone else vector

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if container_of(self) is None:
            return super().__call__(*args, **kwargs)
        if self._flat_core is None:  # as to find a layer's size
            return nn.Module.__call__(self, *args, **kwargs)
        # In the original, every call goes through these two.
        usual = all(getattr(type(self), name) is getattr(ReparamModule, name) for name in _STEPS_OF_A_CALL)
        return self.__run(self, None if usual else "_through_overrides", *args, **kwargs)

    def forward(
        self, /, *args: Any, flat_param: Tensor | None = None, buffers: Buffers | None = None, **kwargs: Any
    ) -> Any:
        """Run with ``flat_param``, and with ``buffers`` in the order of ``module.buffers()``, where given.

        Under DataParallel, ``flat_param`` has one row per device. One of another dtype runs in that dtype.
        """
        return self.__run(state_of(self).module, None, *args, flat_param=flat_param, buffers=buffers, **kwargs)

    def __run(
        self,
        owner: nn.Module,
        method: str | None,
        /,
        *args: Any,
        flat_param: Any = None,
        buffers: Any = None,
        **kwargs: Any,
    ) -> Any:
        flat_state = state_of(self)
        if flat_param is not None and flat_state.replica_scope and not (args or kwargs):
            raise ValueError(
                "the batch is shorter than the number of devices, so a row of flat_param came without an "
                "input. Use fp.call(parallel_net, vector, x), which needs no rows."
            )
        return flat_state.run(
            CallRequest(self._row(flat_param), False, self._named(buffers), method), owner, args, kwargs
        )

    def _through_overrides(self, inp: Any) -> Any:
        running = state_of(self).running()
        return self.forward_with_param(inp, running.vector if running and running.vector is not None else self.flat_w)

    def forward_with_param(self, inp: Any, new_w: Tensor) -> Any:
        """``self(inp, flat_param=new_w)``."""
        if container_of(self) is None:
            return self(inp, flat_param=new_w)
        if type(self).unflatten_weight is ReparamModule.unflatten_weight:
            return self.__run(self, None, inp, flat_param=new_w)
        with self.unflatten_weight(new_w):
            return nn.Module.__call__(self, inp)

    def reset(self, state: Any, inplace: bool = True) -> Tensor:
        """Draw new weights as dataset-distillation's ``state.init`` and ``state.init_param`` say.

        Returns ``flat_w`` or, if not ``inplace``, a new vector that leaves the model as it is.
        """
        initialise = initialiser(state.init, state.init_param)
        vector = self.flat_w if inplace else self.get_param(clone=True).requires_grad_()
        with torch.no_grad(), ReparamModule.unflatten_weight(self, vector):
            self.apply(initialise)
        return vector

    def unflatten_weight(self, flat_w: Tensor) -> AbstractContextManager[None]:
        """A context in which the layers hold views of ``flat_w``."""
        return undo_context(self.__bind, CallRequest(self._row(flat_w)))

    def unflattened_param(self, flat_param: Tensor) -> AbstractContextManager[None]:
        """The wrapper's name for ``unflatten_weight``."""
        return self.unflatten_weight(flat_param)

    def __bind(self, undo: UndoStack, request: CallRequest) -> None:
        state_of(self).bind(undo, request, ()).enter(undo)

    def replaced_buffers(self, buffers: Buffers) -> AbstractContextManager[None]:
        """A context in which the layers hold ``buffers``, given in the order of ``module.buffers()``."""
        return undo_context(self.__replace_buffers, self._named(buffers) or {})

    def __replace_buffers(self, undo: UndoStack, buffers: Mapping[str, Tensor]) -> None:
        flat_state = state_of(self)
        flat_state.lock.acquire(undo)
        for name, buffer in buffers.items():
            owner, key = place_of(flat_state.module, name)
            undo.set([(buffer_slots(owner), key, buffer)])

    @property
    def _buffer_infos(self) -> tuple[tuple[str, str, Tensor], ...]:
        """Each buffer with its owner's path and its key. Programs for the wrapper read it."""
        return tuple((*name.rpartition(".")[::2], buffer) for name, buffer in self.module.named_buffers())

    def clear_views(self) -> None:
        """Drop what calls with other vectors have left on the layers. The views themselves never outlast a call."""
        flat_state = state_of(self)
        flat_state.run_locked(flat_state.index.caches.take_back)

    def trace(self, example_input: Tensor | Sequence[Any], **trace_kwargs: Any) -> Self:
        """Check that the model runs on ``example_input``, and return it unchanged.

        The original compiles to TorchScript here, which torch has deprecated. For speed, use ``torch.compile``.
        """
        with torch.no_grad():
            call(self, self.flat_param, example_input if isinstance(example_input, Tensor) else tuple(example_input))
        return self

    def unflatten(self) -> nn.Module:
        """As for any FlatModule. A subclass that builds its own layers has no module to hand back."""
        if container_of(self) is not None:
            raise RuntimeError(
                f"{type(self).__name__} defines its own forward, so there is no module to hand back. Load its "
                "state_dict into a class that has the same layers and subclasses nn.Module."
            )
        return super().unflatten()

    def _row(self, vector: Tensor | None) -> Tensor | None:
        if vector is None:
            return None
        if isinstance(vector, Tensor) and vector.dim() == 2 and len(vector) == 1:
            vector = vector[0]
        state_of(self).check_vector(vector, "flat_param", any_dtype=True)
        return vector

    def _named(self, buffers: Buffers | None) -> dict[str, Tensor] | None:
        if buffers is None:
            return None
        if not isinstance(buffers, Mapping):
            names, buffers = [name for name, _ in state_of(self).module.named_buffers()], list(buffers)
            if len(buffers) != len(names):
                raise ValueError(
                    f"buffers must hold {len(names)} tensors, in the order of net.module.buffers(), got {len(buffers)}."
                )
            buffers = dict(zip(names, buffers, strict=True))
        check_buffers(state_of(self).module, named := dict(buffers))
        return named

    def _migrate(self, state: dict[str, Any]) -> dict[str, Any]:
        if self._flat_core is None:
            return state
        key = next((key for key in ("flat_param", "flat_w") if key in state and key not in self.layout.shapes), None)
        if key is None:
            return state
        vector = state.pop(key)
        if vector.shape != (self.layout.numel,):
            raise RuntimeError(
                f"size mismatch for {key}: the checkpoint has shape {tuple(vector.shape)} and this model needs "
                f"({self.layout.numel},). Build the model with the architecture that saved it."
            )
        if key == "flat_param":  # the wrapper kept the buffers under its child's name
            state = {name.removeprefix("module."): value for name, value in state.items()}
        weights = self.layout.unpack(vector.detach())
        return state | {alias: weights[name] for alias, name in aliases(self.layout).items()}
