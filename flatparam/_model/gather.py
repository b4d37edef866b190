"""Move parameters into one vector without ever holding the model twice."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._slices.layout import Layout, whole
from .._torch.heap import Trimmer
from .._torch.memory import can_hold


def gather(parameters: Mapping[str, Tensor], layout: Layout, dtype: torch.dtype) -> Tensor:
    """The vector of ``parameters``, each of which gives up its memory as soon as it has been copied.

    The system hands out pages only as they are written. A GPU does not, so there the vector is put together on the
    CPU, and goes back once the parameters have left.
    """
    first = next(iter(parameters.values()))
    device = first.device
    vector = torch.empty(0, dtype=dtype, device="cpu")
    vector = torch.empty(layout.numel, dtype=dtype, device="cpu" if can_hold(first, vector) else device)
    trimmer = Trimmer(max(2**20, max(parameter.nbytes for parameter in parameters.values()) // 32))
    try:
        for name, parameter in parameters.items():
            size = parameter.nbytes
            parameter.data, parameter.grad = whole(layout, name).read(vector).copy_(parameter.detach()), None
            trimmer.freed(size)
        return vector.to(device)
    except BaseException:
        for parameter in parameters.values():
            parameter.data = parameter.data.to(device)
        raise
