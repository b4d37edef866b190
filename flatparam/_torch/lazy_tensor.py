"""A tensor that is computed only if something reads it.

It needs the private ``Tensor._make_wrapper_subclass``. No upstream request to make that public is known.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .transforms import tree_map_only
from .types import Args, Kwargs, TorchFunction


class LazyTensor(Tensor):
    """Stands for ``compute()``, which has the shape, dtype and device of ``like``. It has no memory of its own."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor

    def __new__(cls, like: Tensor, compute: Callable[[], Tensor]) -> Self:
        tensor: Any = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        tensor._compute = compute
        return tensor

    def materialize(self) -> Tensor:
        if self._compute is not None:
            with torch.no_grad():
                self._value = self._compute()
            self._compute = None
        return self._value

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    # For the uses that ``__torch_function__`` does not see, such as ``torch.as_tensor`` and TorchScript.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
