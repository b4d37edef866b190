"""What has to be put back for code to run a second time as it did the first."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._call.call import current_scope
from .._changes import temporarily
from .._torch.settings import Defaults, RandomState
from .._torch.transforms import outside_batched_gradients


class ForwardContext:
    """The random number generators, autocast, torch's defaults and flatparam's scope, as they are now.

    ``noting_training_modes`` adds the modules' train or eval modes.
    A long run keeps one for each microstep, so what has not changed since the ``previous`` one is shared with it.
    """

    def __init__(self, device: torch.device, previous: "ForwardContext | None" = None) -> None:
        self._random_state: RandomState = RandomState(device, None if previous is None else previous._random_state)
        self._training_modes: dict[nn.Module, bool] = {} if previous is None else previous._training_modes
        self._autocast = [
            (device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type))
            for device_type in {"cpu", device.type}
            if torch.amp.is_autocast_available(device_type)
        ]
        self._defaults = Defaults.current()
        self._scope = current_scope()._replace(calls=())

    @contextmanager
    def noting_training_modes(self) -> Iterator[None]:
        """A context that notes the mode of each module that this thread runs, and of its children."""
        thread = threading.get_ident()
        modes: dict[nn.Module, bool] = {}

        def note(module: nn.Module, args: object) -> None:
            if threading.get_ident() == thread and module not in modes:
                for layer in module.modules():
                    modes.setdefault(layer, layer.training)

        with register_module_forward_pre_hook(note):
            yield
        if modes != self._training_modes:
            self._training_modes = modes

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A context for the second run. It leaves the generators as it found them."""
        with ExitStack() as stack:
            stack.enter_context(self._random_state.restored())
            for device_type, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(device_type, dtype, enabled))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(outside_batched_gradients())
            modes = [(vars(module), "training", mode) for module, mode in self._training_modes.items()]
            stack.enter_context(temporarily(modes))
            stack.enter_context(self._defaults.restored())
            stack.enter_context(self._scope.entered())
            yield


@contextmanager
def on_copies_of_buffers() -> Iterator[None]:
    """A context in which the modules that this thread runs do not update their buffers a second time."""
    thread = threading.get_ident()
    originals: dict[nn.Module, dict[str, Tensor | None]] = {}

    def swap_in_copies(module: nn.Module, args: object) -> None:
        buffers = module._buffers
        if not buffers or threading.get_ident() != thread or module in originals:
            return
        if not any(call.copies_buffers for call in current_scope().calls):  # fp.call has made copies already
            originals[module] = dict(buffers)
            buffers.update({key: buffer.clone() for key, buffer in buffers.items() if buffer is not None})

    try:
        with register_module_forward_pre_hook(swap_in_copies):
            yield
    finally:
        for module, buffers in originals.items():
            module._buffers.update(buffers)
