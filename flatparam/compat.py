"""A stand-in for both forms of ``ReparamModule``, so that existing code can switch in one line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ._core import execution
from ._core.buffers import check_buffers
from ._core.flat_module import FlatModule
from ._core.gate import Request

__all__ = ["ReparamModule"]


class ReparamModule(FlatModule):
    """A FlatModule with the interface of the ``ReparamModule`` wrapper and of the dataset-distillation base class.

    As there, the vector holds frozen parameters too, and a call with another vector still updates the model's
    buffers. Checkpoints keyed ``flat_param`` or ``flat_w`` load; those that it saves have the model's own keys.

    >>> net = fp.compat.ReparamModule(nn.Linear(2, 1))
    >>> net(torch.ones(2), flat_param=torch.tensor([1.0, 2.0, 3.0]))
    tensor([6.])
    """

    @staticmethod
    def _takes(parameter: Tensor) -> bool:
        return parameter.is_floating_point() or parameter.is_complex()

    @property
    def param_numel(self) -> int:
        """The length of the vector."""
        return self.layout.numel

    @property
    def flat_w(self) -> Tensor:
        """Another name for ``flat_param``."""
        return self.flat_param

    def get_param(self, clone: bool = False) -> Tensor:
        """``flat_param``, or with ``clone`` a copy of it that is a leaf of its own."""
        vector = self.flat_param
        return vector.detach().clone().requires_grad_(vector.requires_grad) if clone else vector

    def forward(
        self,
        /,
        *args: Any,
        flat_param: Tensor | None = None,
        buffers: Sequence[Tensor] | Mapping[str, Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run with ``flat_param``, and with ``buffers`` in the order of ``module.buffers()``, where given.

        Under DataParallel, ``flat_param`` has one row per device.
        """
        if flat_param is not None and self._gate.replica_scope and not (args or kwargs):
            raise ValueError(
                "the batch is shorter than the number of devices, so a row of flat_param came without an "
                "input. Use fp.call(parallel_net, vector, x), which needs no rows."
            )
        return execution.forward(self, args, kwargs, Request(self._row(flat_param), buffers=self._named(buffers)))

    def forward_with_param(self, inp: Any, new_w: Tensor) -> Any:
        """``self(inp, flat_param=new_w)``."""
        return self(inp, flat_param=new_w)

    @contextmanager
    def unflatten_weight(self, flat_w: Tensor) -> Iterator[None]:
        """A context in which the layers of ``self.module`` hold views of ``flat_w``."""
        self._check_usable("unflatten_weight")
        with self._gate.locked(), execution.bind(self, Request(self._row(flat_w)), ()).installed():
            yield

    def _row(self, vector: Tensor | None) -> Tensor | None:
        if vector is None:
            return None
        if isinstance(vector, Tensor) and vector.dim() == 2 and len(vector) == 1:
            vector = vector[0]
        execution.check_vector(self, vector, "flat_param")
        return vector

    def _named(self, buffers: Sequence[Tensor] | Mapping[str, Tensor] | None) -> dict[str, Tensor] | None:
        if buffers is None:
            return None
        if not isinstance(buffers, Mapping):
            names, buffers = [name for name, _ in self._module.named_buffers()], list(buffers)
            if len(buffers) != len(names):
                raise ValueError(
                    f"buffers must hold {len(names)} tensors, in the order of net.module.buffers(), got {len(buffers)}."
                )
            buffers = dict(zip(names, buffers, strict=True))
        check_buffers(self._module, named := dict(buffers))
        return named

    def _migrate(self, state: dict[str, Any]) -> dict[str, Any]:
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
        return state | {alias: weights[name] for alias, name in self.layout._aliases.items()}
