"""The state of the global random number generators that model code can draw from."""

import ctypes
import pickle
import random
import sys
from typing import TypedDict

import torch
from torch import Tensor

from .transforms import tree_map
from .types import PyTree


class RandomData(TypedDict):
    """The files of a ``StoredRun`` have these keys."""

    python: tuple[object, ...]
    numpy: PyTree
    cpu: Tensor
    accelerator: Tensor | None


class RandomState:
    """Python's, NumPy's and torch's generators, and that of ``device``, as they are now."""

    def __init__(self, device: torch.device, previous: "RandomState | None" = None) -> None:
        """Python's state takes 24 kB, so it is shared with the ``previous`` one if it has not changed."""
        self._device = device
        python = random.getstate()
        self._python: tuple[object, ...] = previous._python if previous and previous._python == python else python
        numpy = sys.modules.get("numpy.random")
        self._numpy = None if numpy is None else numpy.get_state(legacy=False)
        self._cpu = torch.get_rng_state()
        self._accelerator = torch.get_device_module(device).get_rng_state(device) if _has_generator(device) else None

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)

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
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()  # a CUDA graph's capture forbids reading it
    return device.type not in ("cpu", "meta")


def _bytes_of(state: Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # with no operation that a transform or a mode would see
