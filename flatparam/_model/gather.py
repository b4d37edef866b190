"""Move parameters into one vector without ever holding the model twice."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._slices.layout import Layout, whole
from .._torch.heap import Trimmer
from .._torch.memory import can_assign_data


def gather(parameters: Mapping[str, Tensor], layout: Layout, dtype: torch.dtype) -> Tensor:
    """Return a vector with the values of ``parameters``, and free each one's memory as soon as it has been copied.

    The operating system allocates pages only as they are written, but a GPU allocates all at once. So the vector is
    always built on the CPU, and moves to the parameters' device once their memory there is free.
    """
    first = next(iter(parameters.values()))
    device = first.device
    can_use_cpu = can_assign_data(first, torch.empty(0, dtype=dtype, device="cpu"))
    vector = torch.empty(layout.numel, dtype=dtype, device="cpu" if can_use_cpu else device)
    largest = max(parameter.nbytes for parameter in parameters.values())
    trimmer = Trimmer(max(2**20, largest // 32))
    try:
        for name, parameter in parameters.items():
            nbytes = parameter.nbytes
            parameter.data = whole(layout, name).read(vector).copy_(parameter.detach())
            parameter.grad = None
            trimmer.freed(nbytes)
        return vector.to(device)
    except BaseException:
        for parameter in parameters.values():
            parameter.data = parameter.data.to(device)
        raise
