"""What has to be put back, or held still, for a step to run a second time as it did the first."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._call import scope
from .._changes import during
from .._torch.modules import buffer_slots


class Conditions:
    """The random number generators, autocast and flatparam's scope, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generators = self._generator_states()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind)
        ]
        self._scope = scope.current()._replace(calls=())

    def _generator_states(self) -> list[Tensor]:
        if self._device.type == "cpu":
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self._device).get_rng_state(self._device)]

    def _set_generators(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(states[1], self._device)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._set_generators, self._generator_states())
            self._set_generators(self._generators)
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(during(scope.enter, self._scope))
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
