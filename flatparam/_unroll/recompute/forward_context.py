"""What has to be put back, or held still, for a step to run a second time as it did the first."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..._call import scope
from ..._torch.modules import buffer_slots
from ..._undo import UndoStack, undo_context


class ForwardContext:
    """The random number generators, autocast, flatparam's scope and the modules' modes, as they are now.

    What has not changed since the ``previous`` ones is shared with them.
    """

    def __init__(self, device: torch.device, previous: "ForwardContext | None") -> None:
        self._device = device
        self._generators = self._generator_states()
        if previous is not None and previous._generators[0] == self._generators[0]:
            self._generators[0] = previous._generators[0]
        self._modes: dict[nn.Module, bool] = {}
        self._earlier_modes = {} if previous is None else previous._modes
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind)
        ]
        self._scope = scope.current()._replace(calls=())

    def _generator_states(self) -> list[Any]:
        numpy = sys.modules.get("numpy.random")
        own = None if self._device.type == "cpu" else torch.get_device_module(self._device).get_rng_state(self._device)
        return [random.getstate(), numpy and numpy.get_state(legacy=False), torch.get_rng_state(), own]

    def _set_generators(self, states: list[Any]) -> None:
        python, numpy, cpu, own = states
        random.setstate(python)
        torch.set_rng_state(cpu)
        if numpy is not None:
            sys.modules["numpy.random"].set_state(numpy)
        if own is not None:
            torch.get_device_module(self._device).set_rng_state(own, self._device)

    @contextmanager
    def watching_modules(self) -> Iterator[None]:
        """Note whether each module that this thread runs, and each of its children, is in training mode."""
        thread = threading.get_ident()

        def note(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread and module not in self._modes:
                for layer in module.modules():
                    self._modes.setdefault(layer, layer.training)

        with register_module_forward_pre_hook(note):
            yield
        self._modes = self._earlier_modes if self._modes == self._earlier_modes else self._modes

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._set_generators, self._generator_states())
            self._set_generators(self._generators)
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            stack.enter_context(torch.enable_grad())
            modes = [(vars(module), "training", mode) for module, mode in self._modes.items()]
            stack.enter_context(undo_context(UndoStack.set, modes))
            stack.enter_context(undo_context(scope.enter, self._scope))
            yield


@contextmanager
def buffers_restored() -> Iterator[None]:
    """Have every module that this thread runs, other than in a pure call, work on copies of its buffers."""
    thread = threading.get_ident()
    originals: dict[nn.Module, dict[str, Tensor | None]] = {}

    def swap_in_copies(module: nn.Module, args: Any) -> None:
        if threading.get_ident() != thread or module in originals or not (slots := buffer_slots(module)):
            return
        if not any(call.pure for call in scope.current().calls):
            originals[module] = dict(slots)
            slots.update({key: buffer.clone() for key, buffer in slots.items() if buffer is not None})

    try:
        with register_module_forward_pre_hook(swap_in_copies):
            yield
    finally:
        for module, buffers in originals.items():
            buffer_slots(module).update(buffers)
