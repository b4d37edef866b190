"""A module whose weights are one vector."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from torch import Tensor, nn

from .._torch.modules import child_slots, parameter_slots
from .._torch.transforms import traced
from .._torch.wrapper import Wrapper
from . import execution, scope
from .binding import Overlay
from .flattenable import check_module, check_parameters
from .gate import Gate
from .grad_mask import GradMask
from .layout import Layout
from .pieces import check_disjoint
from .selectors import Selector, as_mask, resolve
from .slots import Slots
from .split import Split


class FlatModule(Wrapper):
    """A module whose trainable parameters are one vector, ``flat_param``. Make one with ``flatten``.

    It runs, moves, copies and pickles as any module does, and its ``state_dict`` is the original model's.
    """

    def __init__(self, module: nn.Module) -> None:
        check_module(module)
        parameters = {name: p for name, p in module.named_parameters() if self._takes(p)}
        check_parameters(module, parameters)
        super().__init__(module)
        self._slots = Slots(module, parameters)
        self._gate = Gate()
        self._split: Split | None = None
        self._grad_mask: GradMask | None = None
        self._overlays: list[Overlay] = []
        self._released = False
        vector = nn.Parameter(self.layout.pack([parameter.detach() for parameter in parameters.values()]))
        parameter_slots(self)["flat_param"] = vector
        self._slots.take_over(module, vector)

    @staticmethod
    def _takes(parameter: Tensor) -> bool:
        return parameter.requires_grad

    @property
    def flat_param(self) -> Tensor:
        """The trainable parameters in ``named_parameters()`` order, row-major, tied weights once.

        An ``nn.Parameter``. After ``split`` it is the same memory as a function of the leaves, so gradients
        that reach it go on to them.
        """
        return self._vector if self._split is None else self._split.whole(parameter_slots(self))

    @property
    def layout(self) -> Layout:
        """Where each parameter lies in the vector."""
        return self._slots.layout

    @property
    def module(self) -> nn.Module:
        """The wrapped module. It gives the current weights' results; a backward pass through it raises."""
        self._refresh()
        return self._module

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Exactly the wrapped module's forward pass, buffer updates included."""
        return execution.forward(self, args, kwargs)

    def mask(self, *selectors: Selector) -> Tensor:
        """A bool vector that is True at the selected entries. Combine masks with ``|``, ``&`` and ``~``."""
        return as_mask(resolve(selectors, self.layout, self._module), self.layout.numel, self._vector.device)

    def mask_grad(self, *selectors: Selector) -> None:
        """From now on, keep ``flat_param.grad`` exactly zero outside the selection. ``"*"`` lifts the mask.

        Weight decay and momentum still move entries whose gradient is zero; ``MaskedOptimizer`` does not.
        """
        self._check_usable("mask_grad", split=False)
        frozen = ~self.mask(*selectors)
        if self._grad_mask is not None:
            self._grad_mask.detach()
        self._grad_mask = GradMask(frozen) if frozen.any() else None
        self._attach_grad_mask()

    def split(self, *selectors: Selector) -> list[nn.Parameter]:
        """Make the selected entries the only trainable parameters, in place of any earlier split.

        Returns one contiguous leaf per selector and tensor matched, shaped as indexing would give. Where a
        weight's leaves are whole rows, its linear, convolution and embedding layers skip the other rows' gradient.

        >>> net = fp.flatten(nn.Linear(4, 6))
        >>> [tuple(leaf.shape) for leaf in net.split(fp.select("weight")[:2], "bias")]
        [(2, 4), (6,)]
        """
        self._check_usable("split")
        pieces = resolve(selectors, self.layout, self._module)
        check_disjoint(pieces)
        with self._locked():
            self.merge()
            slots = parameter_slots(self)
            self._split = Split(slots["flat_param"], self._slots, pieces)
            slots.update(self._split.parameters, flat_param=None)
            return [slots[key] for key in self._split.leaf_keys]

    def merge(self) -> None:
        """End a split, if there is one: ``flat_param`` is the one trainable parameter again."""
        with self._locked():
            if self._split is not None:
                self._split.release()
                slots = parameter_slots(self)
                for key in self._split.parameters:
                    del slots[key]
                slots["flat_param"], self._split = self._split.vector, None

    def unflatten(self) -> nn.Module:
        """Hand the module back as an ordinary one, with the current weights. This object cannot run again."""
        self._check_usable("unflatten")
        with self._locked():
            self._slots.check_intact(self._module)
            self.merge()
            for overlay in list(self._overlays):
                execution.remove_overlay(self, overlay)
            self._slots.release(self.module)
            self._released = True
        return self._module

    def extra_repr(self) -> str:
        vector = self._vector
        split = "" if self._split is None else f", leaves={len(self._split.leaf_keys)}"
        return f"numel={self.layout.numel}, dtype={vector.dtype}, device={vector.device}{split}"

    @property
    def _module(self) -> nn.Module:
        return child_slots(self)["module"]

    @property
    def _vector(self) -> Tensor:
        """The parameter that owns the weights' memory."""
        if self._split is not None:
            return self._split.vector
        displaced = self._gate.displaced
        return parameter_slots(self)["flat_param"] if displaced is None else displaced

    def _check_usable(self, action: str, *, split: bool = True) -> None:
        if self._released:
            raise RuntimeError(
                f"cannot {action}: unflatten() has handed this module back. Use it, or flatten it again."
            )
        if not split and self._split is not None:
            raise RuntimeError(
                f"{action} works on flat_param.grad, and this model is split, so its leaves get the gradients. "
                "Train the leaves with an ordinary optimizer, or call net.merge() first."
            )

    def _attach_grad_mask(self) -> None:
        if self._grad_mask is not None:
            self._grad_mask.attach(self._vector)

    def _locked(self) -> AbstractContextManager[Any]:
        return self._gate.locked()

    def _refresh(self) -> None:
        vector = self._vector
        at_rest = not (self._released or traced() or execution.running(self) or self._gate.replica_scope)
        if at_rest and type(vector) is nn.Parameter:
            if self._split is not None:
                self._split.sync()
            self._slots.follow(self._module, vector)

    def _convert(self, convert: Callable[[Tensor], Tensor], convert_all: Callable[[], Any]) -> None:
        if self._released:
            convert_all()
            return
        self._refresh()
        self._slots.check_intact(self._module)
        slots, device = parameter_slots(self), self._vector.device
        slots["flat_param"] = self._vector  # a split keeps it out of the registry
        try:
            convert_all()
        finally:
            if self._split is not None:
                self._split.vector, slots["flat_param"] = slots["flat_param"], None
                self._split.link(slots)
        self._slots.convert_forms(convert, device)
        self._slots.link(self._module, self._vector)
        self._attach_grad_mask()

    def _prepare_replica(self, replica: Self) -> None:
        replica._gate = Gate()
        with self._locked():  # a request that is still there is this thread's
            replica._gate.request = self._gate.request
        replica._gate.replica_scope = scope.current()._replace(calls=())

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and self._gate.replica_scope:
            parameter_slots(self)[name] = value  # DataParallel is filling in a replica's parameters
        elif name.startswith("_") or name not in parameter_slots(self):
            super().__setattr__(name, value)
        elif value is not (self._vector if name == "flat_param" else parameter_slots(self)[name]):  # as after -=
            raise AttributeError(
                f"{name} cannot be replaced or sharded, because the module's layers share its memory. Copy into "
                "it under torch.no_grad(), or run another vector with fp.call(net, vector, ...). fully_shard "
                "can take frozen submodules, or the result of net.unflatten()."
            )

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)
        self._attach_grad_mask()


def flatten(module: nn.Module) -> FlatModule:
    """Take ``module`` over, without copying it, so that its trainable parameters become one vector.

    Frozen parameters and buffers stay in the module. With mixed dtypes the vector has the widest, and each
    layer still sees its own. A module that is refused is left untouched.

    >>> net = fp.flatten(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)))
    >>> net.flat_param.shape
    torch.Size([13])
    >>> list(net.state_dict())
    ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    return FlatModule(module)
