"""torch's global state that decides what code computes, and that a second run of a step must find as the first did.

That is torch's defaults, its choice of kernels, and the random generators.
"""

import ctypes
import pickle
import random
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_map

from .cuda_graphs import runs_for_capture
from .modes import mode_on_top
from .types import PyTree


class Defaults(NamedTuple):
    # The default device is a torch function mode. Those are off during backward(), so a replay must enter it again.
    device: torch.device | None
    dtype: torch.dtype
    uses_cudnn: bool
    attention_backends: tuple[SDPBackend, ...]  # those that ``sdpa_kernel`` allows, which round differently

    @staticmethod
    def current() -> "Defaults":
        devices = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
        device, backends = devices[-1] if devices else None, tuple(_cur_sdpa_kernel_backends())
        return Defaults(device, torch.get_default_dtype(), torch.backends.cudnn.enabled, backends)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A context in which these are the defaults."""
        present = Defaults.current()
        with ExitStack() as stack:
            if self.device is not None and self.device != present.device:
                stack.enter_context(mode_on_top(DeviceContext(self.device)))
            if self.dtype != present.dtype:
                stack.callback(torch.set_default_dtype, present.dtype)
                torch.set_default_dtype(self.dtype)
            if self.uses_cudnn != present.uses_cudnn:
                stack.callback(torch._C._set_cudnn_enabled, present.uses_cudnn)
                torch._C._set_cudnn_enabled(self.uses_cudnn)
            if self.attention_backends != present.attention_backends:
                stack.enter_context(sdpa_kernel(list(self.attention_backends)))
            yield


_DEFAULT_MODE = 0
_WARN_MODE = 1  # an operation that has no deterministic kernel warns, and runs all the same
_STRICT_MODE = 2
_WARNING_TEXT = " does not have a deterministic implementation"


class _Settings(NamedTuple):
    debug_mode: int
    fills_new_tensors: bool
    # cuDNN's benchmark may choose another algorithm in another thread, such as that of the backward pass.
    cudnn_benchmark: bool
    cudnn_deterministic: bool

    @staticmethod
    def current() -> "_Settings":
        cudnn = torch.backends.cudnn
        fills = torch._C._get_deterministic_fill_uninitialized_memory()
        return _Settings(torch.get_deterministic_debug_mode(), fills, cudnn.benchmark, cudnn.deterministic)

    def made_deterministic(self) -> "_Settings":
        if self.debug_mode != _DEFAULT_MODE:  # the user's own choice, which may be stricter
            return self._replace(cudnn_benchmark=False, cudnn_deterministic=True)
        return _Settings(_WARN_MODE, fills_new_tensors=False, cudnn_benchmark=False, cudnn_deterministic=True)

    def apply(self) -> None:
        # use_deterministic_algorithms would import the compiler, and the setters in torch.backends raise after its
        # disable_global_flags().
        torch.set_deterministic_debug_mode(self.debug_mode)
        torch._C._set_deterministic_fill_uninitialized_memory(self.fills_new_tensors)
        torch._C._set_cudnn_benchmark(self.cudnn_benchmark)
        torch._C._set_cudnn_deterministic(self.cudnn_deterministic)


class _OpenContexts:
    """The open ``deterministic_kernels`` contexts. torch's settings are for all threads, and hold while any is open."""

    # scikit-learn reads this of each warning filter, as of a regular expression, and pickles the filters too.
    pattern = ".*" + _WARNING_TEXT

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._operations_by_context: dict[object, set[str]] = {}
        self._users_settings: _Settings | None = None
        # ``warnings`` calls ``match(text)`` on a filter's pattern, and this object acts as one. catch_warnings would
        # make Python forget which warnings it has shown, so the user's own would come again at every step.
        self._filter: Any = ("ignore", self, UserWarning, None, 0)

    def open(self, context: object, operations: set[str]) -> None:
        with self._lock:
            self._operations_by_context[context] = operations
            if self._users_settings is None:
                self._users_settings = _Settings.current()
                self._users_settings.made_deterministic().apply()
                _filters().insert(0, self._filter)

    def close(self, context: object) -> None:
        with self._lock:
            self._operations_by_context.pop(context, None)
            if not self._operations_by_context and self._users_settings is not None:
                with suppress(ValueError):
                    _filters().remove(self._filter)
                self._users_settings.apply()
                self._users_settings = None

    def match(self, message: str) -> bool:
        """Note the operation that ``message`` is about. Return whether to hide it, as the user never asked for it."""
        operation, found, _ = message.partition(_WARNING_TEXT)
        settings = self._users_settings
        if not found or settings is None:
            return False
        for operations in list(self._operations_by_context.values()):
            operations.add(operation)
        return settings.debug_mode == _DEFAULT_MODE

    def __reduce__(self) -> tuple[object, ...]:
        return re.compile, (self.pattern,)


def _filters() -> Any:
    return warnings.filters  # a list, which its type stub declares as read-only


_open_contexts = _OpenContexts()


@contextmanager
def deterministic_kernels() -> Iterator[set[str]]:
    """A context with deterministic kernels. It gives a set, which gets the names of the operations that had none.

    By default, cuDNN and some of torch's own kernels add in a different order in every run. Training amplifies that
    rounding, until a step that runs again is no longer the one that ran first.
    """
    context = object()
    operations: set[str] = set()
    try:
        _open_contexts.open(context, operations)
        yield operations
    finally:
        _open_contexts.close(context)


@contextmanager
def deterministic_attention() -> Iterator[None]:
    """Within ``deterministic_kernels``, go to the strict mode. CUDA's fused attention only warns in the other."""
    if torch.get_deterministic_debug_mode() != _WARN_MODE:
        yield
        return
    try:
        torch.set_deterministic_debug_mode(_STRICT_MODE)
        yield
    finally:
        torch.set_deterministic_debug_mode(_WARN_MODE)


class RandomData(TypedDict):
    """The files of a ``StoredRun`` have these keys."""

    python: tuple[object, ...]
    numpy: PyTree
    cpu: Tensor
    accelerator: Tensor | None


class RandomState:
    """Python's, NumPy's and torch's generators, and that of ``device``, as they are now."""

    def __init__(
        self, device: torch.device, previous: "RandomState | None" = None, *, only_torch: bool = False
    ) -> None:
        """Python's state takes 24 kB, so it is shared with the ``previous`` one if it has not changed."""
        self._device = device
        python = () if only_torch else random.getstate()
        self._python: tuple[object, ...] = previous._python if previous and previous._python == python else python
        # NumPy 2 imports its generator at the first use, which may come inside the code that is to run twice.
        numpy = None if only_torch else getattr(sys.modules.get("numpy"), "random", None)
        self._numpy = None if numpy is None else numpy.get_state(legacy=False)
        self._cpu = torch.get_rng_state()
        self._accelerator = torch.get_device_module(device).get_rng_state(device) if _has_generator(device) else None

    def restore(self) -> None:
        if self._python:
            random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A context that starts from this state, and leaves the generators as it found them."""
        present = RandomState(self._device, only_torch=not self._python)
        try:
            self.restore()
            yield
        finally:
            present.restore()

    def as_data(self) -> RandomData:
        """Return the state in a form that ``torch.load`` accepts with ``weights_only``."""
        numpy = tree_map(lambda value: value.tolist() if hasattr(value, "tolist") else value, self._numpy)
        return {"python": self._python, "numpy": numpy, "cpu": self._cpu, "accelerator": self._accelerator}

    @classmethod
    def from_data(cls, data: RandomData, device: torch.device) -> "RandomState":
        """Return the state that ``as_data`` gave, for those of its generators that this process has."""
        state = cls(device)
        state._python = data["python"]
        state._cpu = data["cpu"]
        state._numpy = None if state._numpy is None else data["numpy"]
        state._accelerator = None if state._accelerator is None else data["accelerator"]
        return state

    def has_advanced(self) -> bool:
        """Whether any of the generators has been drawn from since."""
        return self._comparable() != RandomState(self._device)._comparable()

    def _comparable(self) -> tuple[object, ...]:
        accelerator = None if self._accelerator is None else _bytes_of(self._accelerator)
        return self._python, pickle.dumps(self._numpy), _bytes_of(self._cpu), accelerator


def _has_generator(device: torch.device) -> bool:
    if runs_for_capture() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return False  # a CUDA graph's capture forbids reading it
    return device.type not in ("cpu", "meta")


def _bytes_of(state: Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # with no operation that a transform or a mode would see
