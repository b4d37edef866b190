"""One call's tensors, put into the module for as long as it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.func import functional_call

from .._torch.caches import recurrent_weights
from .._torch.modules import attribute_at, substituted
from .._torch.transforms import beyond_reverse_mode, transformed
from . import scope
from .gate import Gate
from .intercept import Intercept, Route
from .slots import Slots

Context = Callable[[], AbstractContextManager[Any]]


class Overlay(Protocol):
    """Something that changes every call of a FlatModule until it is removed."""

    # Overlays are bound in order of stage.
    stage: int
    # The buffers that it registered in the module. No call writes to them.
    constants: list[str]

    def bind(self, binding: "Binding") -> None: ...


class Binding:
    def __init__(self, module: nn.Module, slots: Slots, gate: Gate, weights: dict[str, Tensor]) -> None:
        self.module = module
        self.slots = slots
        self.pure = False
        self.step = scope.current().step
        # By parameter name: the weights as supplied, and as the layers are to get them.
        self.weights = weights
        self.replaced: dict[str, Tensor] = {}
        self.routes: dict[str, Route] = {}
        self._paths = slots.paths
        # By slot path: everything else to put into the module, buffers above all.
        self.others: dict[str, Any] = slots.computed_weights(module)
        self.constants: list[str] = []
        self.contexts: list[Context] = []
        self.finishers: list[Callable[[Any], Any]] = []
        self.running = False
        self._gate = gate

    def lookup(self, path: str) -> Any:
        """The attribute at ``path``, as this call sees it."""
        return self.others[path] if path in self.others else attribute_at(self.module, path)

    def weight(self, name: str, paths: Sequence[str]) -> Tensor:
        """The weight ``name``, ready to be replaced. If it is frozen, and so not in the vector, at ``paths``."""
        if name not in self.weights:
            self.weights[name] = self.lookup(name)
            self._paths = self._paths | dict.fromkeys(paths, name)
        return self.weights[name]

    def run(self, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module, or another method of it. ``others`` then holds what the module left there."""
        tensors = self._tensors()
        try:
            self.running = True
            with self._surroundings(tensors):
                if method is None:
                    output = functional_call(self.module, tensors, args, kwargs, tie_weights=False)
                else:
                    with substituted(self.module, tensors):
                        output = attribute_at(self.module, method)(*args, **kwargs)
        finally:
            self.running = False
        self.others = {path: tensors[path] for path in self.others}
        self.others.update({path: tensors[path].detach() for path in self.slots.computed})
        for finish in self.finishers:
            output = finish(output)
        return output

    @contextmanager
    def installed(self, tensors: dict[str, Any] | None = None) -> Iterator[None]:
        tensors = self._tensors() if tensors is None else tensors
        with self._gate.locked(), self._surroundings(tensors), substituted(self.module, tensors):
            yield

    def resume(self, function: Callable[[], Any]) -> Any:
        if self.running:
            # The model differentiates inside its own forward. The weights are in place, and on a GPU this is
            # autograd's thread, which must not wait for the lock that the caller holds.
            with self._surroundings(self._tensors()):
                return function()
        # Recomputation must not update a buffer a second time.
        copies = {path: t.clone() for path, t in self.others.items() if t is not None and path not in self.constants}
        with self.installed(self._tensors() | copies):
            return function()

    def _tensors(self) -> dict[str, Any]:
        weights = self.weights | self.replaced
        return {path: weights[name] for path, name in self._paths.items()} | self.others

    @contextmanager
    def _surroundings(self, tensors: dict[str, Any]) -> Iterator[None]:
        outer = scope.current()
        higher_order = outer.higher_order or transformed() or beyond_reverse_mode()
        contexts: list[Context] = [
            partial(recurrent_weights, self.module.get_submodule(path), path, tensors) for path in self.slots.recurrent
        ]
        contexts += self.contexts
        if self.routes:
            contexts.append(partial(Intercept, list(self.routes.values())))
        with scope.entered(scope.Scope(higher_order, outer.step, (*outer.calls, self))), _nested(contexts):
            yield


def _nested(contexts: Sequence[Context]) -> AbstractContextManager[Any]:
    """As ``ExitStack`` would, in a form that the compiler can trace."""
    return _first_then_rest(contexts) if contexts else nullcontext()


@contextmanager
def _first_then_rest(contexts: Sequence[Context]) -> Iterator[None]:
    with contexts[0](), _nested(contexts[1:]):
        yield
