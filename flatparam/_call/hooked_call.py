"""One run of a module with its call hooks. On a flat model it runs inside the ``Call`` that supplies the weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor, nn

from .._slices.split_parameter import SplitParameter, as_function_of_leaves
from .._torch.graph import without_overrides
from .._torch.modules import has_member, join
from .._torch.transforms import under_transform
from .._torch.types import PyTree
from .._undo import Assignment, UndoStack
from . import scope
from .call import Call
from .hooks import Binding
from .lock import ModuleLock
from .slots import Slots

T = TypeVar("T")

_SHARED_KEY = object()  # the ``key`` of every HookedCall, so ``call.latest`` tells them apart by module


class HookedCall(Call):
    """Reads weights from their slots, lets the call hooks replace them, and runs ``module`` with the result.

    Args:
        layers: The layers whose hooks it binds, by their paths from ``module``.
        bindings: Those hooks.
    """

    def __init__(
        self, module: nn.Module, lock: ModuleLock, layers: Mapping[str, nn.Module], bindings: Sequence[Binding]
    ) -> None:
        super().__init__(_SHARED_KEY, Slots(module, layers), lock, paths={}, weights={}, vector=None)
        self.other_tensors = {}  # a computed weight stays on its layer, as without hooks
        self.path_of = {layer: path for path, layer in layers.items()}
        self._names: dict[int, str] = {}  # by the id of the tensor in a slot
        self._paths_by_layer: dict[nn.Module, list[str]] = {}

        # These are for the hooks to use, along with ``weights`` and ``handlers``.
        self.originals: dict[str, Tensor] = {}  # by name: each weight before any hook
        self.extra_assignments: list[Callable[[], Assignment]] = []  # made whenever the tensors are put in
        self.finishers: list[Callable[[PyTree], PyTree]] = []  # functions of the output
        for binding in bindings:
            binding.hook.bind(self, binding.layers, binding.buffers)

    def add_weight(self, layer: nn.Module, key: str) -> str:
        """Take the slot ``key`` of ``layer`` into the call, and return its weight's name. Tied weights get one name."""
        path = join(self.path_of[layer], key)
        if not has_member(layer, key):
            raise RuntimeError(
                f"{path!r} has a substitute or a backward rule, but is no longer a parameter, as after pruning or a "
                "parametrization. Call remove() on its handle."
            )
        if path not in self.paths:
            self.slots.include(path)
            weight = self.slots.read(path)
            name = self._names.setdefault(id(weight), path)  # a tied weight is named after its first path
            self.paths[path] = name
            self._paths_by_layer.setdefault(layer, []).append(path)
            if name == path:
                is_split = type(weight) is SplitParameter
                self.originals[name] = self.weights[name] = as_function_of_leaves(weight) if is_split else weight
        return self.paths[path]

    def run(self, forward: Callable[[], PyTree]) -> PyTree:
        output = super().run(forward)
        for finish in self.finishers:
            output = finish(output)
        return output

    def run_layer(self, layer: nn.Module, forward: Callable[[], T]) -> T:
        """Return ``forward()``, which is that of ``layer``. Raise if it ran with other weights than this call's."""
        paths = self._paths_by_layer.get(layer)
        if paths is None:
            return forward()
        weights = [self.weights[self.paths[path]] for path in paths]
        addresses = [_address(weight) for weight in weights]
        output = forward()
        for path, weight, address in zip(paths, weights, addresses, strict=True):
            if self.slots.read(path) is not weight or _address(weight) != address:
                raise RuntimeError(
                    f"{path!r} has a substitute or a backward rule, but it or its .data was replaced during the "
                    "forward pass. Edit it in place, or outside the forward pass; to compute with other values, use "
                    "fp.substitute(forward=). If functional_call replaced it, add the rule to the module that you "
                    "pass to functional_call."
                )
        return output

    def enter(self, undo: UndoStack) -> None:
        # Only direct feedback has finishers. Inside a call of the model, that call's own will run.
        if self.finishers and covering_call(self.slots.module) is None:
            raise RuntimeError(
                "direct_feedback needs the model's output, which unflatten_weight and unflattened_param never see. "
                "Call net(x, flat_param=w) instead."
            )
        super().enter(undo)

    def _prepare_module(self, undo: UndoStack) -> dict[str, Tensor]:
        tensors = super()._prepare_module(undo)
        undo.set([make_assignment() for make_assignment in self.extra_assignments])
        return tensors

    def _needs_higher_order(self) -> bool:
        return False  # under a transform, an ordinary model keeps its kernels


def _address(weight: Tensor) -> int:
    """Return a number that ``weight.data = ...`` changes, or 0 for a tensor whose pointer cannot be read."""
    with without_overrides():
        return weight.data_ptr() if type(weight) is Tensor and not under_transform() else 0


def covering_call(layer: nn.Module) -> HookedCall | None:
    """Return the running call that has bound the hooks of ``layer``, if there is one."""
    for call in reversed(list(scope.running)):
        if not isinstance(call, HookedCall) or layer not in call.path_of:
            continue
        # A worker thread that runs a sublayer joins the call. Another thread that calls the same module needs its own.
        if layer is not call.slots.module or call in scope.current().calls:
            return call
    return None
